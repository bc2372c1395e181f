//! Tests through the public interface.

mod chat;
mod chat_limits;
mod chat_oracle;
mod encode;
mod encode_oracle;
mod encoders;
mod files;
mod fixtures;
mod mutation;
mod pretrained;
mod support;
