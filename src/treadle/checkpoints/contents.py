"""What a model's files hold, in their own spelling."""

FAMILY_KEY = "treadle.family"  # in the GGUF files that we write
