//! The kernel's build options and boot parameters that move the cost of a copy.

use std::path::Path;

use hookbench_base::files::{self, read_setting};
use hookbench_record::model::{Fact, Facts};

const MAX_CONFIG_BYTES: u64 = 4 << 20;
const UNKNOWN: &str = "unknown (no kernel config found)";

/// Options that add checks to allocating, copying or locking.
const DEBUG_OPTIONS: [&str; 21] = [
    "DEBUG_ATOMIC_SLEEP",
    "DEBUG_KMEMLEAK",
    "DEBUG_LIST",
    "DEBUG_NET",
    "DEBUG_OBJECTS",
    "DEBUG_PAGEALLOC",
    "DEBUG_PREEMPT",
    "DEBUG_SPINLOCK",
    "DEBUG_VM",
    "GCOV_KERNEL",
    "HARDENED_USERCOPY",
    "KASAN",
    "KCOV",
    "KCSAN",
    "KFENCE",
    "KMSAN",
    "LOCKDEP",
    "MEM_ALLOC_PROFILING",
    "PAGE_POISONING",
    "SLUB_DEBUG_ON",
    "UBSAN",
];

/// Boot parameters whose values bear on speed, and can't name or locate a machine.
const SHOWN_PARAMETERS: [&str; 22] = [
    "amd_iommu",
    "amd_pstate",
    "clocksource",
    "hugepagesz",
    "idle",
    "intel_iommu",
    "intel_pstate",
    "iommu",
    "irqaffinity",
    "isolcpus",
    "mitigations",
    "nohz_full",
    "preempt",
    "rcu_nocbs",
    "retbleed",
    "slab_debug",
    "slub_debug",
    "spec_rstack_overflow",
    "spectre_v2",
    "swiotlb",
    "transparent_hugepage",
    "tsc",
];

/// The running kernel's major and minor version. It shows no feature, since distributions backport.
pub(super) fn kernel_version() -> Option<(u32, u32)> {
    let release = read_setting("/proc/sys/kernel/osrelease")?;
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

pub(super) fn facts() -> Facts {
    let release = read_setting("/proc/sys/kernel/osrelease").unwrap_or_default();
    let paths = [
        "/proc/config.gz".into(),
        format!("/boot/config-{release}"),
        format!("/lib/modules/{release}/config"),
    ];
    let read = |path: &String| files::read_text(Path::new(path), MAX_CONFIG_BYTES).ok();
    let config = paths.iter().find_map(read);
    let command_line = read_setting("/proc/cmdline").unwrap_or_default();
    let preemption = read_setting("/sys/kernel/debug/sched/preempt");
    KernelOptions::new(config.as_deref(), &command_line).facts(preemption.as_deref())
}

struct KernelOptions<'a> {
    config: Option<&'a str>,
    /// Those of the kernel itself. What follows `--` is for init.
    parameters: Vec<String>,
}

impl<'a> KernelOptions<'a> {
    fn new(config: Option<&'a str>, command_line: &str) -> Self {
        let mut parameters = Vec::new();
        // As in the kernel, only double quotes keep spaces together.
        let mut is_quoted = false;
        let words = command_line.split(|c: char| {
            is_quoted ^= c == '"';
            c.is_whitespace() && !is_quoted
        });
        for word in words.take_while(|word| *word != "--") {
            if !word.is_empty() {
                parameters.push(word.replace('"', ""));
            }
        }
        Self { config, parameters }
    }

    /// `preemption_now` is debugfs's list of models, with the one in force in brackets.
    fn facts(&self, preemption_now: Option<&str>) -> Facts {
        let or_unknown = |fact: Option<&str>| fact.unwrap_or(UNKNOWN).to_string();
        let on_alloc = self.switch("init_on_alloc", "INIT_ON_ALLOC_DEFAULT_ON");
        let on_free = self.switch("init_on_free", "INIT_ON_FREE_DEFAULT_ON");
        let in_force = preemption_now.and_then(|models| models.split(['(', ')']).nth(1));
        let mut facts = Facts::default();
        facts.set(Fact::InitOnAlloc, or_unknown(on_alloc));
        facts.set("init_on_free", or_unknown(on_free));
        facts.set(
            "preemption",
            or_unknown(in_force.or(self.preemption_at_boot())),
        );
        facts.set(
            Fact::DebugOptions,
            or_unknown(self.debug_options().as_deref()),
        );
        facts.set(Fact::CommandLine, self.masked_command_line());
        facts
    }

    fn has_option(&self, name: &str) -> Option<bool> {
        let line = format!("CONFIG_{name}=y");
        Some(self.config?.lines().any(|found| found == line))
    }

    /// The value that a parameter was last given. The kernel reads `-` in a name as `_`.
    fn parameter(&self, wanted: &str) -> Option<&str> {
        let mut all = self
            .parameters
            .iter()
            .filter_map(|word| word.split_once('='));
        let (_, value) = all.rfind(|(name, _)| name.replace('-', "_") == wanted)?;
        Some(value)
    }

    /// A boolean parameter, whose default is a build option.
    fn switch(&self, parameter: &str, default: &str) -> Option<&'static str> {
        let given = self.parameter(parameter).unwrap_or_default().to_lowercase();
        let is_on = if given.starts_with(['1', 'y', 't']) || given.starts_with("on") {
            true
        } else if given.starts_with(['0', 'n', 'f']) || given.starts_with("of") {
            false
        } else {
            self.has_option(default)?
        };
        Some(if is_on { "on" } else { "off" })
    }

    fn preemption_at_boot(&self) -> Option<&str> {
        if self.has_option("PREEMPT_DYNAMIC")?
            && let Some(model) = self.parameter("preempt")
        {
            return Some(model);
        }
        let models = [
            ("PREEMPT_RT", "real-time"),
            ("PREEMPT_LAZY", "lazy"),
            ("PREEMPT", "full"),
            ("PREEMPT_VOLUNTARY", "voluntary"),
            ("PREEMPT_NONE", "none"),
        ];
        let built = models
            .iter()
            .find(|(option, _)| self.has_option(option) == Some(true));
        built.map(|(_, model)| *model)
    }

    fn debug_options(&self) -> Option<String> {
        let mut built_in = Vec::new();
        for option in DEBUG_OPTIONS {
            if self.has_option(option)? {
                built_in.push(option);
            }
        }
        Some(if built_in.is_empty() {
            "none".into()
        } else {
            built_in.join(" ")
        })
    }

    /// Any other value may be a disk's id, a host or an address, unless it is a switch or a
    /// small number.
    fn masked_command_line(&self) -> String {
        let mask = |word: &String| {
            let (name, value) = word.split_once('=').unwrap_or((word, ""));
            let is_a_name = name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
            let is_harmless = SHOWN_PARAMETERS.contains(&name)
                || ["", "on", "off", "y", "n", "Y", "N"].contains(&value)
                || value.parse::<i16>().is_ok();
            match (is_a_name, is_harmless) {
                (false, _) => "*".into(),
                (true, false) => format!("{name}=*"),
                (true, true) => word.clone(),
            }
        };
        let words: Vec<String> = self.parameters.iter().map(mask).collect();
        if words.is_empty() {
            "empty".into()
        } else {
            words.join(" ")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: &str = "CONFIG_INIT_ON_ALLOC_DEFAULT_ON=y\n# CONFIG_KASAN is not set\n\
        CONFIG_PREEMPT_DYNAMIC=y\nCONFIG_PREEMPT_VOLUNTARY=y\nCONFIG_DEBUG_LIST=y\n";

    fn fact(config: Option<&str>, command_line: &str, name: &str) -> String {
        KernelOptions::new(config, command_line)
            .facts(None)
            .get(name)
            .unwrap()
            .into()
    }

    #[test]
    fn a_boot_parameter_overrides_the_build() {
        let fact = |command_line, name| fact(Some(CONFIG), command_line, name);
        assert_eq!(fact("", "init_on_alloc"), "on");
        assert_eq!(
            fact("init_on_alloc=1 init-on-alloc=off", "init_on_alloc"),
            "off"
        );
        assert_eq!(fact("-- init_on_free=1", "init_on_free"), "off");
        assert_eq!(fact("", "preemption"), "voluntary");
        assert_eq!(fact("preempt=full", "preemption"), "full");
        assert_eq!(fact("", "debug options"), "DEBUG_LIST");
        let changed_since =
            KernelOptions::new(Some(CONFIG), "").facts(Some("(none) voluntary full"));
        assert_eq!(changed_since.get("preemption"), Some("none"));
    }

    #[test]
    fn nothing_is_guessed_without_a_config() {
        assert_eq!(fact(None, "init_on_alloc=0", "init_on_alloc"), "off");
        for name in [
            "init_on_alloc",
            "init_on_free",
            "preemption",
            "debug options",
        ] {
            assert_eq!(fact(None, "preempt=full", name), UNKNOWN);
        }
    }

    #[test]
    fn the_command_line_names_no_disk_host_or_address() {
        let line = "/boot/vmlinuz root=UUID=3f2a ro ip=10.1.2.3::db1 note=\"my host db1\" \
            isolcpus=2-3 init_on_free=1 serial=48211907 -- --token secret";
        assert_eq!(
            fact(None, line, "command line"),
            "* root=* ro ip=* note=* isolcpus=2-3 init_on_free=1 serial=*"
        );
    }
}
