//! An existing device's queues, and their interrupts.

use std::collections::BTreeSet;

use super::Device;
use hookbench_base::files::read_setting;

impl Device {
    /// How many it has for receiving and for transmitting. A kernel without RPS may not list the first.
    pub fn queue_counts(&self) -> [usize; 2] {
        let queues = self.sysfs_names("queues");
        ["rx-", "tx-"].map(|kind| queues.iter().filter(|name| name.starts_with(kind)).count())
    }

    /// So has a bond of two devices that have one each.
    pub fn has_several_queues(&self) -> bool {
        let counts = self
            .hardware()
            .into_iter()
            .map(|device| device.queue_counts());
        counts
            .map(|[receiving, transmitting]| receiving.max(transmitting))
            .sum::<usize>()
            > 1
    }

    /// Whether XPS has transmit queues for this CPU.
    pub fn is_steered_from(&self, cpu: usize) -> bool {
        let [_, queues] = self.queue_counts();
        let mask = |queue| read_setting(self.sysfs_file(&format!("queues/tx-{queue}/xps_cpus"))?);
        (0..queues).filter_map(mask).any(|mask| has_cpu(&mask, cpu))
    }

    pub fn irqs(&self) -> BTreeSet<u32> {
        // A virtio device sits one level below its PCI function.
        let folders = ["device/msi_irqs", "device/../msi_irqs"];
        let names = folders
            .iter()
            .map(|folder| self.sysfs_names(folder))
            .find(|names| !names.is_empty());
        names.iter().flatten().flat_map(|irq| irq.parse()).collect()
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
    let digit = mask
        .chars()
        .rev()
        .filter_map(|digit| digit.to_digit(16))
        .nth(cpu / 4);
    digit.is_some_and(|digit| digit >> (cpu % 4) & 1 == 1)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mask_is_read_from_its_end() {
        let cpus = Vec::from_iter((0..70).filter(|&cpu| super::has_cpu("2,00000014", cpu)));
        assert_eq!(cpus, [2, 4, 33]);
    }
}
