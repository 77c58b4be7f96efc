"""From a completion to a verdict, in three stages: `finding` the answer, `reading` its value, and `comparing` that."""
