//! How a process divides its memory into budgets, and what it admits under them.

pub mod admission;
pub mod budgets;
