//! Text encoders as networks for `ptero-pipeline`: embedding models and rerankers.

pub mod layers;
