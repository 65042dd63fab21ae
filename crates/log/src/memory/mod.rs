//! How a process shares out its memory, and what it admits.

pub mod admission;
pub mod budgets;
