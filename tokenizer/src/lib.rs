//! Tokenizers and chat templates for language models.
