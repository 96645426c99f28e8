"""`mhc export`: our DeepSeek-V3 in the formats of Xing4.0, which other engines run."""
