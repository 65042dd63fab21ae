//! What the fuzz targets share. Run one with `cargo fuzz run --dev --sanitizer none NAME`.

pub mod exercise;
pub mod input;
pub mod member;
pub mod requests;
pub mod snapshots;
