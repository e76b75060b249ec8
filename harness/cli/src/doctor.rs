//! `doctor`: finds out what this machine can run, by trying each feature on a private link.

use anyhow::{Context, Result, ensure};
use strum::VariantArray;

use hookbench_base::{files, signals};
use hookbench_lab::{build, vm};
use hookbench_measure::engine::nolinear_method;
use hookbench_measure::host::local::Local;
use hookbench_measure::host::{
    Attached, Attachment, Host, Machine, Request, RunRequest, SetUpInfo,
};
use hookbench_measure::plan::{self, Plan, RunOptions, Version};
use hookbench_measure::probe::profile;
use hookbench_measure::probe::stolen::StolenTime;
use hookbench_net::machine::{self, Capability, OldKernel};
use hookbench_net::testbed::{self, Testbed};
use hookbench_net::traffic::{netperf, xsk};
use hookbench_record::model::{Fact, Hook, Link, Mode, Offloads, PassKind, Point, Transport, Unit};
use hookbench_record::packets::Addresses;

#[derive(Default)]
pub struct Diagnosis {
    pub text: String,
    /// Whether a plain `hookbench run` would work.
    pub can_run: bool,
}

impl Diagnosis {
    /// Adds a line with the detail, or with the error and any remedy. Returns whether the feature works.
    fn note(&mut self, what: &str, outcome: Result<String>, remedy: Option<&str>) -> bool {
        let detail = match (&outcome, remedy) {
            (Ok(detail), _) => detail.clone(),
            (Err(error), _) if machine::is_out_of_files(error) => {
                format!("{error:#}. {}", machine::advice_on_open_files())
            }
            (Err(error), Some(remedy)) => format!("{error:#}. {remedy}"),
            (Err(error), None) => format!("{error:#}"),
        };
        let status = if outcome.is_ok() { "ok" } else { "no" };
        self.line(status, &format!("{what:21} {detail}"));
        outcome.is_ok()
    }

    /// Like `note`, for a feature that has no detail to show.
    fn note_plain<T>(&mut self, what: &str, outcome: Result<T>, remedy: Option<&str>) -> bool {
        self.note(what, outcome.map(|_| String::new()), remedy)
    }

    fn line(&mut self, status: &str, text: &str) {
        self.text += &format!("{status:5} {}\n", text.trim_end().replace('\n', " "));
    }
}

pub fn examine(repair: bool) -> Result<Diagnosis> {
    let mut found = Diagnosis::default();
    // A repair that fails is an error of the command. Leftovers are only a line in the diagnosis.
    let killed_runs = match leftovers(repair) {
        Err(error) if repair => return Err(error),
        outcome => outcome,
    };

    let privileges = machine::require_capabilities(&Capability::FOR_PRIVATE_LINK);
    let is_privileged = found.note_plain("privileges", privileges, None);
    let release = machine::facts()
        .get(Fact::Kernel)
        .unwrap_or_default()
        .to_string();
    let has_btf = found.note("BTF", machine::require_btf().map(|()| release), None);
    if let Some(kernel) = OldKernel::running() {
        let advice = "Before 5.18, `run` can't count what became of the packets. \
            `hookbench vm` can boot a newer kernel.";
        found.line("warn", &format!("{kernel}. {advice}"));
    }
    if is_privileged && has_btf {
        if found.note_plain("kernel tracing", machine::require_no_lockdown(), None) {
            found.can_run = try_hooks(&mut found)?;
            let clocks = StolenTime::start().map(|stolen| match stolen.has_steal_clock() {
                true => "other processes' time and KVM's steal time".into(),
                false => "other processes' time".into(),
            });
            found.note("stolen windows", clocks, None);
            let tap = Local::with_default_cpus().and_then(|mut host| set_up(&mut host, Link::Tap));
            let remedy = "It needs the tun module and /dev/net/tun";
            found.note_plain("--link tap", tap, Some(remedy));
        }
        try_modes(&mut found);
        found.note("--profile", profile::best_event().map(String::from), None);
        if let Err(error) = try_clock(&mut found) {
            found.note("clock", Err(error), None);
        }
    } else {
        let skipped = "The arms and modes can't be tried until that is fixed. `report`, \
            `compare`, `vm` and `kernel` need neither.";
        found.line("", skipped);
    }
    found.note_plain("netperf", netperf::is_installed(), None);
    let qemu = vm::find_qemu().map(|path| format!("has {}", files::name_of(&path)));
    found.note("vm", qemu, None);
    found.note_plain("kernel", build::require_tools(), None);
    let ssh = which::which("ssh").ok().context("ssh is not on PATH");
    found.note_plain("--peer", ssh, Some("Install openssh-client"));
    found.note("killed runs", killed_runs, None);
    Ok(found)
}

/// Looks for devices that a killed run has left changed.
fn leftovers(repair: bool) -> Result<String> {
    let names = testbed::left_changed(repair)?.join(", ");
    if names.is_empty() {
        return Ok("none has left a change behind".into());
    }
    ensure!(
        repair,
        "one has left changes on {names}: run `hookbench doctor --repair`"
    );
    Ok(format!("repaired {names}"))
}

/// Builds the set-up of a default run on this kind of link.
fn set_up(host: &mut dyn Host, link: Link) -> Result<(Plan, SetUpInfo)> {
    let plan = plan::plan_run(&RunOptions {
        link,
        ..RunOptions::defaults()
    })?;
    let description = host.ask(Request::SetUp(plan.jobs[0].clone().into()))?;
    Ok((plan, description))
}

/// Returns whether any hook can be timed.
fn try_hooks(found: &mut Diagnosis) -> Result<bool> {
    let host: &mut dyn Host = &mut Local::with_default_cpus()?;
    let (plan, description) = match set_up(host, Link::Veth) {
        Ok(built) => built,
        Err(error) => {
            let remedy = "It needs CONFIG_NET_NS, the veth module and raw tracepoints";
            return Ok(found.note("private link", Err(error), Some(remedy)));
        }
    };
    let work = plan.run_work().next().context("the plan has no job")?;
    let method = nolinear_method(work, &[description])?;
    let mut any_can_be_timed = false;
    for &hook in Hook::VARIANTS {
        signals::check()?;
        let Some(point) = hook.point() else { continue };
        let attachment = Attachment {
            hook,
            method: hook.needs_method().then_some(method),
            version: Version::Main,
            pass: if hook.can_be_timed() {
                PassKind::Marked
            } else {
                PassKind::Unmarked
            },
        };
        let remedy = if point == Point::ClsBpf || hook.needs_method() {
            "It needs the sch_ingress and cls_bpf modules"
        } else {
            "Use a newer kernel"
        };
        let works = found.note(&hook.to_string(), attach(host, attachment), Some(remedy));
        any_can_be_timed |= works && hook.can_be_timed();
    }
    Ok(any_can_be_timed)
}

/// Returns the attachment as the kernel reports it.
fn attach(host: &mut dyn Host, attachment: Attachment) -> Result<String> {
    let attached: Attached = host.ask(RunRequest::Attach(attachment))?;
    let as_reported = attached.as_reported.unwrap_or_default();
    match attachment.method {
        Some(method) => Ok(format!("{as_reported}, method {method}")),
        None => Ok(as_reported),
    }
}

fn try_modes(found: &mut Diagnosis) {
    const PATCHED_KERNEL: &str = "Boot a kernel that has it with `hookbench vm`";
    let remedy = "It needs CONFIG_XDP_SOCKETS, the bridge module and CAP_NET_RAW";
    found.note_plain("--traffic xsk", open_xsk(Mode::XskCopy, true), Some(remedy));
    for (mode, remedy) in [
        (Mode::XskCopy, "It needs CONFIG_XDP_SOCKETS and CAP_NET_RAW"),
        (Mode::XskBudget, PATCHED_KERNEL),
        (Mode::XskBatch, PATCHED_KERNEL),
        (
            Mode::XskZerocopy,
            "Try a NIC with --dev, or an emulated one with `hookbench vm --nic igb`",
        ),
    ] {
        found.note_plain(&mode.to_string(), open_xsk(mode, false), Some(remedy));
    }
}

fn open_xsk(mode: Mode, with_feeder: bool) -> Result<()> {
    let testbed = Testbed::veth(plan::DEFAULT_MTU as u32, Offloads::Wire, with_feeder)?;
    let device = testbed.sender.context("no sender")?;
    let frame = Addresses::PRIVATE.frame(Transport::Udp, plan::SMALL_FRAME);
    xsk::sender(&device, &frame, &xsk::XskOptions::for_mode(mode, 1), None)?;
    Ok(())
}

fn try_clock(found: &mut Diagnosis) -> Result<()> {
    let mut local = Local::default();
    let hello = Request::Hello {
        unit: Unit::Ns,
        cpus: Vec::new(),
        device: None,
    };
    let machine: Machine = <dyn Host>::ask(&mut local, hello)?;
    let (read_cost, resolution) = (machine.clock.read_cost, machine.clock.resolution);
    let detail = format!("a read takes {read_cost:.0} ns; resolution {resolution} ns");
    found.note("clock", Ok(detail), None);
    for warning in machine.warnings.into_iter().chain(local.warnings_of_cpus()) {
        found.line("warn", &warning.to_string());
    }
    Ok(())
}
