"""The newer rivals of mHC. `docs/method.md` has their formulas."""
