//! Where a packet's payload is when the hook meets it. Linearizing reads all of it, so this can
//! double the cost.

use super::named_values;

named_values! {
    pub enum Cache {
        /// Sender and receiver share one CPU, whose cache holds the payload
        Hot,
        /// The same, but the payload comes from memory, as after DMA
        Cold,
        /// Two CPUs, whose distance is measured in every round
        Remote,
    }
}

impl Cache {
    pub fn uses_one_cpu(self) -> bool {
        self != Self::Remote
    }
}
