//! The C interface of ptero's language model runner.
