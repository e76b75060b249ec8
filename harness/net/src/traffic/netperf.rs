//! Real netperf and netserver. They make the traffic; no figure comes from them.
//!
//! The control connection is made before any program is attached and stays idle until after
//! the last is gone, so neither the samples nor the program ever meet it.

use std::net::{IpAddr, TcpListener};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Flow, Place, Spec, cold, policy, tcp};
use crate::child::{Child, last_lines};
use crate::sys::{self, Confinement};
use hookbench_base::{files, signals};
use hookbench_record::model::{Link, Side, Traffic, Transport};
use hookbench_record::packets::Addresses;

const START_UP: Duration = Duration::from_secs(5);
/// What a TCP stream writes at a time. It is netperf's own choice under Linux's default buffers.
const WRITE_BYTES: usize = 16 << 10;
/// Without /etc/protocols, a UDP sender merely isn't told of full queues.
const HARMLESS: &[&str] = &["enable_enobufs failed"];
pub const HOW_TO_GET: &str =
    "install netperf (Debian has it in non-free), or use --generator builtin";

pub fn locate(program: &str) -> Result<PathBuf> {
    files::find_on_path(program).with_context(|| format!("{program} is not on PATH: {HOW_TO_GET}"))
}

pub fn is_installed() -> Result<()> {
    locate("netperf").and(locate("netserver")).map(drop)
}

fn family(ip: IpAddr) -> &'static str {
    if ip.is_ipv6() { "-6" } else { "-4" }
}

fn confinement(spec: &Spec, place: Place, side: Side) -> Result<Confinement> {
    Ok(Confinement {
        netns: place.device.socket_netns().for_child()?,
        cpu: Some(place.cpu),
        policy: policy::of(&spec.case.common(), side),
        as_nobody: side == Side::Receiver,
    })
}

pub fn serve(flow: &mut Flow, spec: &mut Spec, place: Place) -> Result<()> {
    let ip = spec.addresses.receiver.ip;
    if spec.case.traffic == Traffic::TcpStream && spec.case.link == Link::Veth {
        limit_cold_segments(spec, place)?;
    }
    if spec.case.is_cold() {
        let header_bytes = spec.case.framing().payload_at(Transport::Tcp);
        flow.bookmark = Some(cold::Bookmark::new(
            cold::pool(place.cpu)?,
            place.device,
            header_bytes,
        )?);
    }
    let free_ports = || {
        let control = TcpListener::bind((ip, 0))?;
        let data = TcpListener::bind((ip, spec.addresses.receiver.port))?;
        Ok((control.local_addr()?.port(), data.local_addr()?.port()))
    };
    let (port, data_port) = place.device.socket_netns().enter(free_ports)?;
    spec.control_port = Some(port);
    spec.addresses.receiver.port = data_port;
    // As root, and with a socket for stdin, netserver unlinks /dev/null on exit. Hence -D,
    // no stdin and no privileges. With -f it is one process, which dies with us.
    let mut command = Command::new(locate("netserver")?);
    command.args([
        "-D",
        "-f",
        "-N",
        family(ip),
        "-L",
        &ip.to_string(),
        "-p",
        &port.to_string(),
    ]);
    let mut server = Child::spawn(&mut command, confinement(spec, place, Side::Receiver)?)?;
    let (table, any_address) = if ip.is_ipv6() {
        ("tcp6", "0".repeat(32))
    } else {
        ("tcp", "0".repeat(8))
    };
    let table = format!("/proc/{}/net/{table}", server.process.id());
    let entry = format!(":{port:04X} {any_address}:0000 0A");
    let listening = signals::wait_for(START_UP, || {
        server.check()?;
        Ok(std::fs::read_to_string(&table)
            .is_ok_and(|table| table.contains(&entry))
            .then_some(()))
    })?;
    listening
        .with_context(|| format!("netserver didn't start to listen{}", server.last_words()))?;
    flow.adopt(server);
    Ok(())
}

/// The sendfile test has no option for the segment size, so the receiver's route asks for it. The
/// cases of a job share that route, so each sets it.
fn limit_cold_segments(spec: &Spec, place: Place) -> Result<()> {
    let router = Addresses::second_link(spec.case.framing().ip).sender.ip;
    let limit = tcp::segment_limit(spec)?.filter(|_| spec.case.is_cold());
    let gateway = spec.case.forwards.then_some(router);
    place
        .device
        .advertise_mss(spec.addresses.sender.ip, gateway, limit)
}

pub fn drive(flow: &mut Flow, spec: &Spec, place: Place) -> Result<()> {
    static IS_PROVEN: AtomicBool = AtomicBool::new(false);
    if !IS_PROVEN.load(Ordering::Relaxed) {
        prove(spec, place)?;
        IS_PROVEN.store(true, Ordering::Relaxed);
    }
    let payload = spec.payload_bytes()?;
    let write = tcp::write_bytes(spec, WRITE_BYTES)?;
    let (test, mut options) = match spec.case.traffic {
        Traffic::TcpRr => ("-t TCP_RR".into(), format!("-r {payload},{payload} -D")),
        Traffic::UdpRr => ("-t UDP_RR".into(), format!("-r {payload},{payload}")),
        Traffic::UdpStream => ("-t UDP_STREAM".into(), format!("-m {payload} -R 1")),
        _ if spec.case.is_cold() => {
            // netperf goes round a ring of this many pieces of the file.
            let pool = cold::pool(place.cpu)?;
            let pieces = pool.ring_bytes() / write as u64;
            let file = sys::path_of(&pool.file);
            let test = format!("-t TCP_SENDFILE -F {} -W {pieces},", file.display());
            (test, format!("-m {write}"))
        }
        _ => ("-t TCP_STREAM".into(), format!("-m {write}")),
    };
    if spec.case.traffic == Traffic::TcpStream
        && !spec.case.is_cold()
        && let Some(bytes) = tcp::segment_limit(spec)?
    {
        options += &format!(" -G {bytes}");
    }
    if spec.case.traffic.transport() == Transport::Tcp
        && let Some(bytes) = tcp::buffer_limit(&spec.case.common())
    {
        options += &format!(" -s {bytes} -S {bytes}");
    }
    let seconds = spec.lifetime.as_secs();
    let port = spec.addresses.receiver.port;
    // Unless its connection is reset, TCP's port is still in use from the last start.
    let is_udp = spec.case.traffic.transport() == Transport::Udp;
    let mut own_port = String::new();
    if spec.keeps_its_ports || (is_udp && spec.case.link.is_private()) {
        own_port = spec.addresses.sender.port.to_string();
    }
    let arguments = format!("{test} -l {seconds} -- {options} -P {own_port},{port}");
    // It complains of an option that it doesn't know, and goes on as if that were another.
    let netperf = start(spec, place, &arguments)?.expecting_silence(HARMLESS);
    flow.to_reset = spec.keeps_its_ports.then(|| netperf.process.id());
    flow.adopt(netperf);
    Ok(())
}

/// Ten transactions, to see that this is a netperf and that it works.
fn prove(spec: &Spec, place: Place) -> Result<()> {
    let output = start(spec, place, "-t TCP_RR -l -10 -- -k THROUGHPUT")?.finish(START_UP)?;
    ensure!(
        is_sensible(&output),
        "netperf printed no sensible throughput for a trial run:\n{}",
        last_lines(&output, 5)
    );
    Ok(())
}

fn start(spec: &Spec, place: Place, arguments: &str) -> Result<Child> {
    let control_port = spec.control_port.context("no netserver is listening")?;
    let mut command = Command::new(locate("netperf")?);
    command.args([family(spec.addresses.sender.ip), "-P", "0"]);
    command.args(["-L", &spec.addresses.sender.ip.to_string()]);
    command.args(["-H", &spec.addresses.receiver.ip.to_string()]);
    command.args(["-p", &control_port.to_string()]);
    command.args(arguments.split_whitespace());
    Child::spawn(&mut command, confinement(spec, place, Side::Sender)?)
}

fn is_sensible(output: &str) -> bool {
    let throughput = output
        .lines()
        .find_map(|line| line.trim().strip_prefix("THROUGHPUT=")?.parse::<f64>().ok());
    throughput.is_some_and(|value| value.is_finite() && value > 0.0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_positive_number_is_a_throughput() {
        assert!(super::is_sensible("a warning\nTHROUGHPUT=1234.50\n"));
        for nonsense in [
            "",
            "THROUGHPUT=nan",
            "THROUGHPUT=-1.00",
            "THROUGHPUT=inf",
            "12.5",
        ] {
            assert!(!super::is_sensible(nonsense), "{nonsense}");
        }
    }
}
