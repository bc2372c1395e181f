//! A typed tensor graph with passes, a float executor, partitioning and .pte emission.
