//! What this machine can run, found by trying each thing on a private link.

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;

use crate::arm::{Arm, Method, name_of};
use crate::bytecode::frame::Hook;
use crate::machine::{self, Capability, Cpus};
use crate::packets::{Addresses, Transport};
use crate::plan::{Mode, Receiver, RunCase, TapPath, TxCase};
use crate::probe::{self, profile::Profiler};
use crate::program::Selection;
use crate::record::Unit;
use crate::runner::bench::Bench;
use crate::runner::health;
use crate::runner::station::{Job, Pass, Station};
use crate::testbed::{Offloads, Testbed, journal};
use crate::traffic::{Traffic, netperf, xsk};
use crate::{files, signals};

#[derive(Default)]
pub struct Diagnosis {
    pub text: String,
    /// Whether a plain `hookbench run` would work.
    pub can_run: bool,
}

impl Diagnosis {
    /// Adds a line, and returns whether the thing works.
    fn note(&mut self, what: &str, outcome: Result<String>, remedy: &str) -> bool {
        let line = match &outcome {
            Ok(detail) => format!("ok    {what:21} {detail}"),
            Err(error) => format!(
                "no    {what:21} {error:#}{}{remedy}",
                if remedy.is_empty() { "" } else { ". " }
            ),
        };
        self.text += &format!("{}\n", line.trim_end().replace('\n', " "));
        outcome.is_ok()
    }
}

pub fn examine(repair: bool) -> Result<Diagnosis> {
    let mut found = Diagnosis::default();
    let plain = |outcome: Result<()>| outcome.map(|()| String::new());
    let killed_runs = match journal::left_changed(repair) {
        Err(error) if repair => return Err(error),
        Ok(names) if names.is_empty() => Ok("none has left a change behind".into()),
        Ok(names) if repair => Ok(format!("repaired {}", names.join(", "))),
        Ok(names) => Err(anyhow!(
            "one has left changes on {}: run `hookbench doctor --repair`",
            names.join(", ")
        )),
        Err(error) => Err(error),
    };
    let needed = [Capability::Bpf, Capability::Perfmon, Capability::NetAdmin, Capability::SysAdmin];
    let is_privileged = found.note("privileges", plain(machine::require_capabilities(&needed)), "");
    let has_btf = found.note(
        "BTF",
        machine::require_btf().map(|()| machine::facts().remove("kernel").unwrap_or_default()),
        "",
    );
    if is_privileged && has_btf {
        found.can_run = arms(&mut found)?;
        modes(&mut found);
        let tap = bench(Traffic::UdpStream, Some(TapPath::Fast)).map(drop);
        found.note("--link tap", plain(tap), "It needs the tun module and /dev/net/tun");
        found.note(
            "--profile",
            Profiler::new().and_then(|_| probe::profile::best_event()).map(String::from),
            "",
        );
        let clock = probe::clock::measure(Unit::Ns);
        let warnings = clock
            .as_ref()
            .map_or(Ok(Vec::new()), |clock| health::of_machine(clock, Cpus::choose(&[])?))?;
        found.note(
            "clock",
            clock.map(|clock| {
                format!(
                    "a read takes {:.0} ns; resolution {} ns",
                    clock.read_cost, clock.resolution
                )
            }),
            "",
        );
        found.text.extend(warnings.iter().map(|warning| format!("warn  {warning}\n")));
    } else {
        found.text += "      The arms and modes can't be tried until that is mended. `report`, `compare`, `vm` and `kernel` need neither.\n";
    }
    found.note("netperf", plain(netperf::is_installed()), "");
    let tools = [
        ("vm", "qemu-system-x86_64", "Install qemu-system-x86"),
        ("kernel", "pahole", "Install dwarves, gcc, make, flex, bison and bc"),
        ("--peer", "ssh", "Install openssh-client"),
    ];
    for (what, tool, remedy) in tools {
        found.note(
            what,
            files::find_on_path(tool)
                .map(|_| format!("has {tool}"))
                .with_context(|| format!("{tool} is not on PATH")),
            remedy,
        );
    }
    found.note("killed runs", killed_runs, "");
    Ok(found)
}

fn bench(traffic: Traffic, tap_path: Option<TapPath>) -> Result<Bench> {
    let (program, offloads, receiver) =
        ("pass".to_string(), Some(Offloads::Wire), Receiver::Socket);
    let selection = Selection::open(&program, Hook::Xdp)?;
    let case = RunCase {
        program,
        traffic,
        netperf: false,
        mtu: 1500,
        size: 1514,
        offloads,
        batch: 1,
        rate: None,
        receiver,
        tap_path,
    };
    Bench::new(Job {
        case,
        program: selection,
        tc_version: None,
        setup: Default::default(),
        per_cpu: false,
        cpus: Vec::new(),
        site: None,
        facts: Default::default(),
    })
}

/// Returns whether any arm can be timed.
fn arms(found: &mut Diagnosis) -> Result<bool> {
    let mut bench = match bench(Traffic::TcpStream, None) {
        Ok(bench) => bench,
        Err(error) => {
            return Ok(found.note(
                "private link",
                Err(error),
                "It needs CONFIG_NET_NS, the veth module and raw tracepoints",
            ));
        }
    };
    let method = if bench.describe()?.has_knob { Method::Knob } else { Method::Prelinearized };
    let mut any_is_timed = false;
    for &arm in &Arm::value_variants()[1..] {
        signals::check()?;
        let method = (arm == Arm::XdpgenericNolinear).then_some(method);
        let attached = bench.attach(Pass { arm, method, timed: arm.is_timed() }).map(|attached| {
            let method = method.map(|method| format!(", method {}", name_of(&method)));
            attached.as_reported.unwrap_or_default() + &method.unwrap_or_default()
        });
        let remedy = match arm {
            Arm::ClsBpf | Arm::ClsBpfPull | Arm::XdpgenericNolinear => {
                "It needs the sch_ingress and cls_bpf modules"
            }
            _ => "Use a newer kernel",
        };
        any_is_timed |= found.note(&name_of(&arm), attached, remedy) && arm.is_timed();
    }
    Ok(any_is_timed)
}

fn modes(found: &mut Diagnosis) {
    let frame = Addresses::PRIVATE.frame(Transport::Udp, 64);
    let open = |mode: Mode, with_bridge| {
        let device =
            Testbed::veth(1500, Offloads::Wire, with_bridge)?.sender.context("no sender")?;
        xsk::senders(&device, &frame, &TxCase::default().xsk_options(mode), 1)
            .map(|_| String::new())
    };
    found.note(
        "--traffic xsk",
        open(Mode::XskCopy, true),
        "It needs CONFIG_XDP_SOCKETS, the bridge module and CAP_NET_RAW",
    );
    for mode in [Mode::XskCopy, Mode::XskBudget, Mode::XskBatch, Mode::XskZerocopy] {
        let remedy = match mode {
            Mode::XskCopy => "It needs CONFIG_XDP_SOCKETS and CAP_NET_RAW",
            Mode::XskZerocopy => "Try a NIC, with --dev and --peer",
            _ => "Boot a kernel that has it with `hookbench vm`",
        };
        found.note(&name_of(&mode), open(mode, false), remedy);
    }
}
