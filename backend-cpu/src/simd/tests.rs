//! Each kernel against the scalar reference.
