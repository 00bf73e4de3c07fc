"""Markov chains for DPPs and m-DPPs. They need no decomposition, and are not exact."""

from dppserve.samplers.chains.sampler import CHAINS, ChainSamples, chain_cost, run_chains

__all__ = ["CHAINS", "ChainSamples", "chain_cost", "run_chains"]
