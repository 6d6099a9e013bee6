"""The methods of `gpufleet.client.Client`, by subject."""
