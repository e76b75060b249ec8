//! The other host, reached through the system's ssh. It runs no daemon and opens no port of ours.

pub mod agent;
pub mod rpc;

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::child::Child;
use crate::packets::Address;
use crate::plan::DeviceOptions;
use crate::record::{Facts, Side};
use crate::runner::sink::Sink;
use crate::runner::site::{Description, Locator, Site};
use crate::runner::station::{Job, Station};
use crate::sys::Confinement;
use agent::{Hello, READY, SILENCE, VERSION};
use rpc::{Call, Lines, Reply};

/// Logging in and copying the binary may take this long.
const START_UP: Duration = Duration::from_secs(120);

pub struct Peer {
    input: Option<ChildStdin>,
    output: Lines,
    ssh: Child,
    /// Why no more calls can be made.
    failure: Option<String>,
    pub hello: Hello,
}

/// The peer in its role, its description, and this host's and the peer's addresses.
type Opened<'a> = (&'a mut Peer, Description, [Address; 2]);

impl Peer {
    pub fn connect(host: &str, options: &DeviceOptions) -> Result<Self> {
        let executable =
            std::fs::read(crate::sys::own_executable()).context("reading our own executable")?;
        let mut command = ssh_command(host, options, &executable);
        let mut ssh = Child::spawn_with(
            &mut command,
            Confinement::default(),
            Stdio::piped(),
            Some(Stdio::piped()),
        )?;
        let (input, output) = (
            ssh.process.stdin.take(),
            Lines::new(ssh.process.stdout.take().context("ssh has no stdout")?),
        );
        let mut peer = Self { input, output, ssh, failure: None, hello: Hello::default() };
        // Login scripts may print anything before ours speaks.
        let version = loop {
            let line = peer.line(START_UP).context("can't start hookbench on the peer")?;
            if line.ends_with("hookbench send") {
                // If this fails ssh has ended, and the next line's absence says why.
                let _ = peer.input.as_mut().map(|input| input.write_all(&executable));
            } else if let Some((_, version)) = line.split_once(READY) {
                break version.to_string();
            }
        };
        ensure!(version == VERSION, "the peer has hookbench {version}, and this is {VERSION}");
        peer.hello = peer.call("hello", ())?;
        Ok(peer)
    }

    /// Tells the peer how long a silence may last without meaning that the connection is gone.
    pub fn expect_pause(&mut self, pause: Duration) -> Result<()> {
        self.call("expect_pause", pause)
    }

    pub fn call<T: DeserializeOwned>(
        &mut self,
        method: &str,
        arguments: impl Serialize,
    ) -> Result<T> {
        self.failure.as_ref().map_or(Ok(()), |failure| Err(anyhow!("{failure}")))?;
        let call = Call { method: method.into(), arguments: serde_json::to_value(arguments)? };
        // If this fails ssh has ended, and the reply's absence says why.
        let _ = self.input.as_mut().map(|input| rpc::send(input, &call));
        // Loading a large program can keep the peer busy for a while.
        let line = self.line(2 * SILENCE).context("lost the peer");
        let line = line.inspect_err(|error| self.failure = Some(format!("{error:#}")))?;
        let reply: Reply =
            serde_json::from_str(&line).context("the peer's reply makes no sense")?;
        Ok(serde_json::from_value(reply.map_err(|error| anyhow!("on the peer: {error}"))?)?)
    }

    fn line(&mut self, limit: Duration) -> Result<String> {
        match self.output.next(limit)? {
            Some(line) => Ok(line),
            None => {
                self.ssh.wait(Duration::from_secs(2))?;
                self.ssh.check().and(Err(anyhow!("ssh closed the connection")))
            }
        }
    }

    pub fn open_station(
        &mut self,
        job: &Job,
        options: &DeviceOptions,
        here: &Description,
        facts: &mut Facts,
    ) -> Result<Opened<'_>> {
        let site = job.site.as_ref().map(|site| other_end(site, options, here)).transpose()?;
        self.call::<()>("open_station", Job { site, cpus: Vec::new(), ..job.clone() })?;
        let there = (&mut *self).describe()?;
        self.opened(here, there, facts)
    }

    pub fn open_sink(
        &mut self,
        site: &Site,
        options: &DeviceOptions,
        here: &Description,
        facts: &mut Facts,
    ) -> Result<Opened<'_>> {
        self.call::<()>("open_sink", other_end(site, options, here)?)?;
        let there = (&mut *self).describe_sink()?;
        self.opened(here, there, facts)
    }

    fn opened(
        &mut self,
        here: &Description,
        mut there: Description,
        facts: &mut Facts,
    ) -> Result<Opened<'_>> {
        ensure!(
            there.mtu == here.mtu,
            "the two devices' MTUs differ ({} here, {} on the peer): give --mtu",
            here.mtu,
            there.mtu
        );
        let addresses =
            [own_address(here)?, there.address.context("the peer's device has no IPv4 address")?];
        facts.extend(
            self.hello
                .machine
                .iter()
                .chain(&there.facts)
                .map(|(name, fact)| (format!("peer {name}"), fact.clone())),
        );
        there.warnings = self
            .hello
            .warnings
            .iter()
            .chain(&there.warnings)
            .map(|warning| format!("on the peer: {warning}"))
            .collect();
        Ok((self, there, addresses))
    }
}

impl Drop for Peer {
    /// Closing its input makes the agent clean up and end. Give it the time, signal or not.
    fn drop(&mut self) {
        self.input = None;
        for _ in 0..300 {
            if !matches!(self.ssh.process.try_wait(), Ok(None)) {
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

fn own_address(here: &Description) -> Result<Address> {
    here.address.context("--dev has no IPv4 address for the peer to reach")
}

fn other_end(site: &Site, options: &DeviceOptions, here: &Description) -> Result<Site> {
    let device = options
        .peer_dev
        .clone()
        .map_or(Locator::Toward(own_address(here)?.ip.into()), Locator::Named);
    let side = if site.side == Side::Receiver { Side::Sender } else { Side::Receiver };
    Ok(Site { device, side, ssh_server: None, ..*site })
}

fn ssh_command(host: &str, options: &DeviceOptions, executable: &[u8]) -> Command {
    // One line, so that a login shell of any kind passes it on to sh.
    let script = include_str!("start.sh")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .collect::<Vec<_>>()
        .join(" ");
    let (identity, bytes) = (agent::identity(executable), executable.len().to_string());
    let remote = [
        "sh",
        "-c",
        &script,
        "sh",
        &identity,
        &bytes,
        options.peer_binary.as_deref().unwrap_or(""),
    ];
    let mut command = Command::new("ssh");
    // A prompt could never be answered: ssh runs outside the terminal's foreground group.
    command.args([
        "-T",
        "-o",
        "BatchMode=yes",
        "-o",
        "ClearAllForwardings=yes",
        "-o",
        "RemoteCommand=none",
    ]);
    command.args(["-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=5"]);
    command.args(options.ssh_config.iter().flat_map(|path| ["-F".as_ref(), path.as_os_str()]));
    command.args(["--", host, &shell_words::join(remote)]);
    // Under sudo, "the user's own configuration" is that of whoever typed it.
    if let Some((uid, gid)) = crate::files::sudo_user().filter(|_| nix::unistd::geteuid().is_root())
    {
        command.uid(uid).gid(gid);
    }
    command
}
