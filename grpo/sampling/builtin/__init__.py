"""The built-in sampler: continuous batching over a paged KV cache, on the policy's own modules."""
