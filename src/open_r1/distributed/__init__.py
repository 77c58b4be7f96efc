"""What differs between DDP, DeepSpeed and FSDP2, and what keeps their processes together. No TRL here."""
