//! A device's queues and interrupts.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::Device;
use hookbench_base::files::{self, read_setting};

impl Device {
    /// The numbers of RX and TX queues. A kernel without RPS may list no RX queues.
    pub fn queue_counts(&self) -> [usize; 2] {
        let queues = self.sysfs_names("queues");
        ["rx-", "tx-"].map(|kind| queues.iter().filter(|name| name.starts_with(kind)).count())
    }

    /// Summed over the underlying hardware, so true for a bond of two single-queue devices.
    pub fn has_several_queues(&self) -> bool {
        let queues = |device: &Self| device.queue_counts().into_iter().max().unwrap_or(0);
        self.hardware().iter().map(queues).sum::<usize>() > 1
    }

    /// Whether XPS maps this CPU to any of its TX queues.
    pub fn has_xps_for(&self, cpu: usize) -> bool {
        let [_, queues] = self.queue_counts();
        let mask = |queue| read_setting(self.sysfs_file(&format!("queues/tx-{queue}/xps_cpus"))?);
        (0..queues).filter_map(mask).any(|mask| has_cpu(&mask, cpu))
    }

    /// A file of its PCI function, in sysfs. For virtio that is the parent of `device`.
    pub(super) fn pci_file(&self, name: &str) -> Option<PathBuf> {
        let within = |folder| self.sysfs_file(&format!("{folder}/{name}"));
        within("device").or_else(|| within("device/.."))
    }

    pub fn irqs(&self) -> BTreeSet<u32> {
        let folder = self.pci_file("msi_irqs");
        let paths = folder.iter().flat_map(|folder| files::dir_entries(folder));
        paths.flat_map(|irq| files::name_of(&irq).parse()).collect()
    }

    /// Each interrupt with its CPUs, as `IRQ:CPUS`.
    pub(super) fn irq_affinity(&self) -> Option<String> {
        let describe = |irq| {
            let cpus = read_setting(format!("/proc/irq/{irq}/smp_affinity_list"))?;
            Some(format!("{irq}:{cpus}"))
        };
        let affinities: Vec<String> = self.irqs().into_iter().filter_map(describe).collect();
        (!affinities.is_empty()).then(|| affinities.join(" "))
    }
}

/// `mask` is as sysfs writes it, such as `1,00000004`.
fn has_cpu(mask: &str, cpu: usize) -> bool {
    let mut digits = mask.chars().rev().filter_map(|digit| digit.to_digit(16));
    digits.nth(cpu / 4).unwrap_or(0) >> (cpu % 4) & 1 == 1
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mask_is_read_from_its_end() {
        let cpus = Vec::from_iter((0..70).filter(|&cpu| super::has_cpu("2,00000014", cpu)));
        assert_eq!(cpus, [2, 4, 33]);
    }
}
