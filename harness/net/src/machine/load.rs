//! Per-CPU load, from /proc/stat.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use hookbench_base::files::read_setting;
use hookbench_base::signals;

/// Tick-based accounting can charge a daemon's short wake-up with three ticks in ten.
const BUSY_THRESHOLD: f64 = 0.3;
/// How long the CPUs are watched, to see whether they are idle.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

/// How each CPU has spent its time since the boot.
pub struct Ticks(BTreeMap<usize, CpuTime>);

/// In ticks, or as fractions of an interval.
#[derive(Clone, Copy, Default)]
struct CpuTime {
    busy: f64,
    stolen: f64,
    idle: f64,
}

/// How each CPU spent an interval.
#[derive(Clone, Default)]
pub struct CpuLoad(BTreeMap<usize, CpuTime>);

impl Ticks {
    pub fn read() -> Self {
        Self::parse(&read_setting("/proc/stat").unwrap_or_default())
    }

    pub fn parse(stat: &str) -> Self {
        let of_line = |line: &str| {
            let (cpu, numbers) = line.strip_prefix("cpu")?.split_once(' ')?;
            let mut numbers = numbers.split_whitespace().flat_map(str::parse::<f64>);
            let [user, nice, system, idle, iowait, irq, softirq, stolen] =
                std::array::from_fn(|_| numbers.next().unwrap_or(0.0));
            let (busy, idle) = (user + nice + system + irq + softirq, idle + iowait);
            Some((cpu.parse().ok()?, CpuTime { busy, stolen, idle }))
        };
        Self(stat.lines().filter_map(of_line).collect())
    }

    pub fn since(&self, start: &Self) -> CpuLoad {
        let of_cpu = |(&cpu, now): (&usize, &CpuTime)| {
            let then = start.0.get(&cpu)?;
            let (busy, stolen) = (now.busy - then.busy, now.stolen - then.stolen);
            let ticks = [busy, stolen, now.idle - then.idle];
            let all = ticks.iter().sum::<f64>().max(1.0);
            let [busy, stolen, idle] = ticks.map(|ticks| ticks / all);
            Some((cpu, CpuTime { busy, stolen, idle }))
        };
        CpuLoad(self.0.iter().filter_map(of_cpu).collect())
    }
}

impl CpuLoad {
    /// Watches the CPUs for a moment.
    pub fn measure() -> Result<Self> {
        let start = Ticks::read();
        signals::sleep(SAMPLE_INTERVAL)?;
        Ok(Ticks::read().since(&start))
    }

    /// A CPU's utilisation. `None` if it was practically idle.
    pub fn busy(&self, cpu: usize) -> Option<f64> {
        Some(self.0.get(&cpu)?.busy).filter(|&share| share > BUSY_THRESHOLD)
    }

    /// A CPU's steal time, as a fraction.
    pub fn stolen(&self, cpu: usize) -> f64 {
        self.0.get(&cpu).map_or(0.0, |shares| shares.stolen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_come_from_the_right_line_and_fields() {
        let others = "cpu  9 9 9 9 9 9 9 9 0 0\ncpu10 7 7 7 7 7 7 7 7";
        let before = Ticks::parse(&format!("{others}\ncpu1 10 0 10 100 0 0 0 0 0 0"));
        let after = Ticks::parse(&format!("{others}\ncpu1 30 0 20 150 0 0 10 10 0 0"));
        let load = after.since(&before);
        assert_eq!((load.busy(1), load.stolen(1)), (Some(0.4), 0.1));
        assert_eq!((load.busy(10), load.stolen(10)), (None, 0.0));
    }
}
