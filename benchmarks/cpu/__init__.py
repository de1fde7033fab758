"""Times text generation on the CPU beside CTranslate2 and llama.cpp."""
