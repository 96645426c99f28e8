"""Settings in, a typed plan out, and what that plan will cost."""
