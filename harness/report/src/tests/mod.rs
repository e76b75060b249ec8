//! Findings and reports of made-up rounds.

mod advice;
mod audits;
mod changes;
mod damage;
mod formats;
mod gate;
mod gro;
mod joins;
mod labels;
mod made_up;
mod margins;
mod profiles;
mod questions;
mod ratios;
mod sweeps;
mod windows;
mod work;
