//! These need no root, no kernel feature and no download. `make check` runs them.

mod answers;
mod commands;
mod export;
mod figures;
mod findings;
mod links;
mod messages;
mod outputs;
mod patches;
mod results;
mod snapshots;
