//! Finds the CPUs that handle the interrupts which a sender's frames raise.
//!
//! A driver completes frames, and in zero-copy mode sends them, where that queue's interrupt goes.
//! The other queues' interrupts go to most other CPUs, and fire for other people's traffic.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use hookbench_base::files::read_setting;
use hookbench_net::machine::parse_list;
use hookbench_net::testbed::Device;

/// The counts are read for only this much sending, since each read walks all possible CPUs.
const OBSERVATION_TIME: Duration = Duration::from_secs(1);
/// An interrupt whose rate rose by less than this share of the largest rise is put down to other
/// traffic.
const MIN_SHARE: f64 = 0.1;
/// How many standard deviations of a Poisson count a rise must have.
const MIN_DEVIATIONS: f64 = 4.0;

pub struct Interrupts {
    last_read: Instant,
    last_counts: BTreeMap<u32, u64>,
    is_sending: bool,
    idle: IrqCounts,
    sending: IrqCounts,
}

#[derive(Default)]
struct IrqCounts {
    time: Duration,
    by_irq: BTreeMap<u32, u64>,
}

impl Interrupts {
    pub fn of(device: &Device) -> Self {
        let hardware = device.hardware();
        let irqs = hardware.iter().flat_map(Device::irqs);
        Self {
            last_counts: irqs.map(|irq| (irq, count(irq))).collect(),
            last_read: Instant::now(),
            is_sending: false,
            idle: IrqCounts::default(),
            sending: IrqCounts::default(),
        }
    }

    /// Call as the sender starts or stops.
    pub fn note(&mut self, is_sending: bool) {
        if self.sending.time >= OBSERVATION_TIME {
            return;
        }
        let counted = if self.is_sending {
            &mut self.sending
        } else {
            &mut self.idle
        };
        for (&irq, last) in &mut self.last_counts {
            let now = count(irq);
            *counted.by_irq.entry(irq).or_default() +=
                now.saturating_sub(std::mem::replace(last, now));
        }
        counted.time += std::mem::replace(&mut self.last_read, Instant::now()).elapsed();
        self.is_sending = is_sending;
    }

    pub fn serving_cpus(&mut self) -> BTreeSet<usize> {
        self.note(self.is_sending);
        let affinity = |irq| read_setting(format!("/proc/irq/{irq}/effective_affinity_list"));
        let irqs = raised(&self.idle, &self.sending);
        let lists = irqs.into_iter().filter_map(affinity);
        lists.flat_map(|list| parse_list(&list)).collect()
    }
}

fn count(irq: u32) -> u64 {
    let by_cpu = read_setting(format!("/sys/kernel/irq/{irq}/per_cpu_count")).unwrap_or_default();
    by_cpu.split(',').flat_map(str::parse::<u64>).sum()
}

/// The interrupts that fired significantly more often while we sent.
fn raised(idle: &IrqCounts, sending: &IrqCounts) -> Vec<u32> {
    let scale = sending.time.div_duration_f64(idle.time);
    let rise = |(&irq, &count): (&u32, &u64)| {
        let expected = scale * *idle.by_irq.get(&irq)? as f64;
        let rise = count as f64 - expected;
        (rise > MIN_DEVIATIONS * (expected * (1.0 + scale)).sqrt()).then_some((irq, rise))
    };
    let mut rises: BTreeMap<u32, f64> = sending.by_irq.iter().filter_map(rise).collect();
    let largest = rises.values().copied().fold(0.0, f64::max);
    rises.retain(|_, rise| *rise >= MIN_SHARE * largest);
    rises.into_keys().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_that_is_busy_with_other_traffic_does_not_serve_us() {
        let counted = |milliseconds, counts: [u64; 4]| IrqCounts {
            time: Duration::from_millis(milliseconds),
            by_irq: (40..).zip(counts).collect(),
        };
        let idle = counted(100, [0, 5000, 2, 0]);
        assert_eq!(raised(&idle, &counted(1000, [0, 51_000, 8000, 30])), [42]);
        assert!(raised(&idle, &counted(1000, [0, 51_000, 22, 0])).is_empty());
    }
}
