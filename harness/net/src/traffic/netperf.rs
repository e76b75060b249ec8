//! Real netperf and netserver. They make the traffic; no figure comes from them.
//!
//! The control connection is made before any program is attached and stays idle until after
//! the last is gone, so neither the samples nor the program ever meet it.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, TcpListener};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Flow, FlowSpec, cold, policy, tcp};
use crate::child::{Child, last_lines};
use crate::sys::{self, Confinement};
use crate::testbed::Device;
use hookbench_base::signals;
use hookbench_record::model::{Link, Side, Transport};
use hookbench_record::packets::Addresses;

const START_TIMEOUT: Duration = Duration::from_secs(5);
/// What a TCP stream writes at a time. It is netperf's own choice under Linux's default buffers.
const WRITE_BYTES: usize = 16 << 10;
/// Complaints to ignore. Without /etc/protocols, a UDP sender merely isn't told of full queues.
const HARMLESS: &[&str] = &["enable_enobufs failed"];
pub const HOW_TO_GET: &str =
    "install netperf (Debian has it in non-free), or use --generator builtin";

pub fn locate(program: &str) -> Result<PathBuf> {
    let path = which::which(program).ok();
    path.with_context(|| format!("{program} is not on PATH: {HOW_TO_GET}"))
}

pub fn is_installed() -> Result<()> {
    locate("netperf").and(locate("netserver")).map(drop)
}

fn family(ip: IpAddr) -> &'static str {
    if ip.is_ipv6() { "-6" } else { "-4" }
}

fn confinement(spec: &FlowSpec, device: &Device, cpu: usize, side: Side) -> Result<Confinement> {
    Ok(Confinement {
        netns: device.socket_netns().for_child()?,
        cpu: Some(cpu),
        policy: policy::of(&spec.case.common(), side),
        as_nobody: side == Side::Receiver,
        ..Confinement::default()
    })
}

pub(super) fn receive(
    flow: &mut Flow,
    spec: &mut FlowSpec,
    device: &Device,
    cpu: usize,
) -> Result<()> {
    let ip = spec.addresses.receiver.ip;
    if spec.case.traffic.is_tcp_stream() && spec.case.link == Link::Veth {
        limit_cold_segments(spec, device)?;
    }
    if spec.case.is_cold() {
        let header_bytes = spec.case.framing().payload_at(Transport::Tcp);
        flow.bookmark = Some(cold::Bookmark::new(cpu, device, header_bytes as u64)?);
    }
    let free_ports = || {
        let control = TcpListener::bind((ip, 0))?;
        let data = TcpListener::bind((ip, spec.addresses.receiver.port))?;
        Ok((control.local_addr()?.port(), data.local_addr()?.port()))
    };
    let (port, data_port) = device.socket_netns().enter(free_ports)?;
    spec.control_port = Some(port);
    spec.addresses.receiver.port = data_port;
    // As root, and with a socket for stdin, netserver unlinks /dev/null on exit. Hence -D,
    // no stdin and no privileges. With -f it is one process, which dies with us.
    let mut command = Command::new(locate("netserver")?);
    command.args(["-D", "-f", "-N", family(ip)]);
    command.args(["-L", &ip.to_string(), "-p", &port.to_string()]);
    let confinement = confinement(spec, device, cpu, Side::Receiver)?;
    let mut server = Child::spawn(&mut command, confinement)?;
    let (table, any_address) = if ip.is_ipv6() {
        ("tcp6", "0".repeat(32))
    } else {
        ("tcp", "0".repeat(8))
    };
    let table = format!("/proc/{}/net/{table}", server.process.id());
    let entry = format!(":{port:04X} {any_address}:0000 0A");
    let listening = signals::wait_for(START_TIMEOUT, || {
        server.check()?;
        // Each read of the table scans the machine's whole hash table, which takes milliseconds. So it
        // is read once the server sleeps, and no further than its line.
        let is_asleep = !sys::is_runnable(server.process.id() as i32);
        let table = is_asleep.then(|| File::open(&table).ok()).flatten();
        let mut sockets = table
            .into_iter()
            .flat_map(|table| BufReader::new(table).lines().map_while(Result::ok));
        Ok(sockets.any(|line| line.contains(&entry)).then_some(()))
    })?;
    listening.with_context(|| {
        format!(
            "netserver didn't start to listen{}",
            server.output_excerpt()
        )
    })?;
    flow.children.push(server);
    Ok(())
}

/// TCP_SENDFILE has no option for the segment size, so the receiver's route advertises an MSS. The
/// cases of a job share that route, so each case sets it.
fn limit_cold_segments(spec: &FlowSpec, device: &Device) -> Result<()> {
    let router = Addresses::second_link(spec.case.framing().ip).sender.ip;
    let limit = tcp::segment_limit(spec)?.filter(|_| spec.case.is_cold());
    let gateway = spec.case.forwards.then_some(router);
    device.advertise_mss(spec.addresses.sender.ip, gateway, limit)
}

pub(super) fn send(flow: &mut Flow, spec: &FlowSpec, device: &Device, cpu: usize) -> Result<()> {
    static IS_TESTED: AtomicBool = AtomicBool::new(false);
    if !IS_TESTED.load(Ordering::Relaxed) {
        smoke_test(spec, device, cpu)?;
        IS_TESTED.store(true, Ordering::Relaxed);
    }
    let traffic = &spec.case.traffic;
    let test = traffic.netperf_test().context("netperf has no such test")?;
    let mut test = test.to_string();
    let payload = spec.payload_bytes()?;
    let write = tcp::write_bytes(spec, WRITE_BYTES)?;
    let is_udp = traffic.transport() == Transport::Udp;
    let mut options = match (traffic.transport(), traffic.is_request_response()) {
        (Transport::Tcp, true) => format!("-r {payload},{payload} -D"),
        (Transport::Udp, true) => format!("-r {payload},{payload}"),
        (Transport::Tcp, false) => format!("-m {write}"),
        (Transport::Udp, false) => format!("-m {payload} -R 1"),
    };
    if spec.case.is_cold() {
        // -W is the number of pieces of the file that netperf cycles through.
        let payloads = cold::payloads(cpu)?;
        let pieces = payloads.ring_bytes() / write as u64;
        let file = sys::path_of(&payloads.file);
        test = format!("TCP_SENDFILE -F {} -W {pieces},", file.display());
    } else if !is_udp && let Some(bytes) = tcp::segment_limit(spec)? {
        options += &format!(" -G {bytes}");
    }
    if !is_udp && let Some(bytes) = tcp::buffer_limit(&spec.case.common()) {
        options += &format!(" -s {bytes} -S {bytes}");
    }
    let seconds = spec.lifetime.as_secs();
    let port = spec.addresses.receiver.port;
    // Unless its connection is reset, TCP's port is still in use from the last start.
    let mut own_port = String::new();
    if spec.keeps_its_ports || (is_udp && spec.case.link.is_private()) {
        own_port = spec.addresses.sender.port.to_string();
    }
    let arguments = format!("-t {test} -l {seconds} -- {options} -P {own_port},{port}");
    // netperf only warns of an unknown option and runs on, so any output is treated as a failure.
    let netperf = start(spec, device, cpu, &arguments)?.expecting_silence(HARMLESS);
    flow.to_reset = spec.keeps_its_ports.then(|| netperf.process.id());
    // A stop would cut a stream's blocked write short, which netperf takes for the end of the test. With
    // netserver stopped, it just stays blocked.
    let to_stop = flow.children.first().filter(|_| traffic.is_tcp_stream());
    flow.to_stop = Some(to_stop.unwrap_or(&netperf).process.id());
    flow.children.push(netperf);
    Ok(())
}

/// Ten transactions, to see that this is a netperf and that it works.
fn smoke_test(spec: &FlowSpec, device: &Device, cpu: usize) -> Result<()> {
    let output =
        start(spec, device, cpu, "-t TCP_RR -l -10 -- -k THROUGHPUT")?.finish(START_TIMEOUT)?;
    ensure!(
        is_sensible(&output),
        "netperf printed no sensible throughput for a trial run:\n{}",
        last_lines(&output, 5)
    );
    Ok(())
}

fn start(spec: &FlowSpec, device: &Device, cpu: usize, arguments: &str) -> Result<Child> {
    let control_port = spec.control_port.context("no netserver is listening")?;
    let mut command = Command::new(locate("netperf")?);
    command.args([family(spec.addresses.sender.ip), "-P", "0"]);
    let alignment = tcp::BUFFER_ALIGNMENT.to_string();
    command.args(["-a", &alignment, "-A", &alignment]);
    command.args(["-L", &spec.addresses.sender.ip.to_string()]);
    command.args(["-H", &spec.addresses.receiver.ip.to_string()]);
    command.args(["-p", &control_port.to_string()]);
    command.args(arguments.split_whitespace());
    Child::spawn(&mut command, confinement(spec, device, cpu, Side::Sender)?)
}

fn is_sensible(output: &str) -> bool {
    let parse = |line: &str| line.trim().strip_prefix("THROUGHPUT=")?.parse::<f64>().ok();
    let throughput = output.lines().find_map(parse);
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
