"""The released name of `engines.critic`."""

from open_r1.engines.critic import CriticEngine

Companion = CriticEngine
