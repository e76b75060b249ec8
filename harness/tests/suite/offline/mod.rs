//! These need no root, no kernel feature and no download. `make check` runs them.

mod answers;
mod circles;
mod commands;
mod export;
mod figures;
mod findings;
mod layers;
mod links;
mod messages;
mod outputs;
mod patches;
mod results;
mod snapshots;
