//! The ways of sending that `tx` compares, and their settings.

use super::named_values;

named_values! {
    #[derive(PartialOrd, Ord)]
    pub enum Mode {
        /// AF_XDP in copy mode, 32 frames a system call
        XskCopy,
        /// The same with XDP_MAX_TX_SKB_BUDGET raised to the batch size (Linux 6.17)
        XskBudget,
        /// The same with the unmerged XDP_GENERIC_XMIT_BATCH
        XskBatch,
        /// AF_XDP in zero-copy mode, where the driver has it
        XskZerocopy,
        /// A connected UDP socket, with sendmmsg
        Udp,
        /// AF_PACKET with the qdisc bypassed, with sendmmsg
        Packet,
    }
}

named_values! {
    pub enum Switch {
        On,
        Off,
    }
}

named_values! {
    pub enum Checksum {
        /// AF_XDP frames carry a finished checksum
        None,
        /// They ask for one through TX metadata, and the device offers to compute it
        Offload,
        /// They ask for one, and the device's checksum offload is off
        Software,
    }
}
