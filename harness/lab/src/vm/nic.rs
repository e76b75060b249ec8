//! The network devices that QEMU can give a guest: two ports of one model, on a hub.

use hookbench_record::model::named_values;

/// The ports' names in the guest. The first is `--dev`, and the second `--loop`.
pub const NIC_PORTS: [&str; 2] = ["eth0", "eth1"];

named_values! {
    pub enum Nic {
        /// Intel 82576: native XDP, and zero-copy from Linux 6.14. It needs QEMU 8
        Igb,
        /// Intel 82574: no native XDP
        #[strum(serialize = "e1000e")]
        E1000e,
        /// What most cloud machines have, here without its offloads
        VirtioNet,
        /// VMware's, with LRO
        #[strum(serialize = "vmxnet3")]
        Vmxnet3,
    }
}

impl Nic {
    /// The kernel modules that it needs, any of which may be built in.
    pub(super) fn modules(self) -> &'static [&'static str] {
        match self {
            Self::Igb => &["macvlan", "igb"],
            Self::E1000e => &["macvlan", "e1000e"],
            Self::VirtioNet => &["macvlan", "virtio_pci", "virtio_net"],
            Self::Vmxnet3 => &["macvlan", "vmxnet3"],
        }
    }

    pub(super) fn qemu_device(self) -> &'static str {
        match self {
            Self::VirtioNet => "virtio-net-pci",
            other => other.into(),
        }
    }

    /// A hub needs no privileges and no network on the host. Each port has its own PCIe bus, or
    /// igb's virtual functions would collide.
    pub(super) fn qemu_arguments(self) -> String {
        let device = self.qemu_device();
        let mut words = "-machine q35".to_string();
        for port in 1..=NIC_PORTS.len() {
            words += &format!(
                " -netdev hubport,id=cable{port},hubid=0 \
                 -device pcie-root-port,id=bus{port},chassis={port} \
                 -device {device},netdev=cable{port},bus=bus{port},romfile="
            );
        }
        words
    }
}
