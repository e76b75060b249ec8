//! The other host of `--peer`, reached through the system's ssh. It runs no daemon and opens no port of ours.
//!
//! [`Remote`] is a [`Host`]. It logs in, runs `start.sh` there, and sends our own executable if the
//! peer lacks it. That starts the [`agent`], which carries out each [`Request`] on a local host and
//! cleans up when its input ends. A request and its [`Reply`] are one line of JSON each.

pub mod agent;
mod lines;

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{ChildStdin, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;

use agent::{IDLE_TIMEOUT, READY, VERSION, WireReply};
use hookbench_base::{files, shell};
use hookbench_measure::host::{Host, Reply, Request};
use hookbench_net::child::Child;
use hookbench_net::sys::{self, Confinement};
use lines::LineReader;

/// Logging in and copying the binary may take this long.
const START_TIMEOUT: Duration = Duration::from_secs(120);
/// Loading a large program can keep the peer busy for a while.
const REQUEST_TIMEOUT: Duration = IDLE_TIMEOUT.saturating_mul(2);
/// How long the agent gets to restore its device, once its input has closed.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(3);
/// What `start.sh` prints when it needs a copy of our executable.
const SEND_EXECUTABLE: &str = "hookbench send";

/// How to reach the peer.
pub struct Ssh {
    pub host: String,
    pub config: Option<PathBuf>,
    /// A hookbench that is already on the peer.
    pub binary: Option<String>,
}

pub struct Remote {
    input: Option<ChildStdin>,
    output: LineReader,
    ssh: Child,
    /// Why no more requests can be made.
    failure: Option<String>,
}

impl Remote {
    pub fn connect(ssh: &Ssh) -> Result<Self> {
        let executable =
            std::fs::read(sys::own_executable()).context("reading our own executable")?;
        let mut command = ssh_command(ssh, &executable);
        let stdout = Some(Stdio::piped());
        let mut ssh =
            Child::spawn_with(&mut command, Confinement::default(), Stdio::piped(), stdout)?;
        let input = ssh.process.stdin.take();
        let output = LineReader::new(ssh.process.stdout.take().context("ssh has no stdout")?);
        let mut remote = Self {
            input,
            output,
            ssh,
            failure: None,
        };
        let version = remote.await_agent(&executable)?;
        ensure!(
            version == VERSION,
            "the peer has hookbench {version}, and this is {VERSION}"
        );
        Ok(remote)
    }

    /// Returns the agent's version. Login scripts may print anything before it speaks.
    fn await_agent(&mut self, executable: &[u8]) -> Result<String> {
        loop {
            let line = self
                .next_line(START_TIMEOUT)
                .context("can't start hookbench on the peer")?;
            if line.ends_with(SEND_EXECUTABLE) {
                self.send(executable);
            } else if let Some((_, version)) = line.split_once(READY) {
                return Ok(version.into());
            }
        }
    }

    /// A failed write means that ssh has exited. The next read reports why.
    fn send(&mut self, bytes: &[u8]) {
        if let Some(input) = &mut self.input {
            let _ = input.write_all(bytes);
        }
    }

    fn next_line(&mut self, timeout: Duration) -> Result<String> {
        const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
        if let Some(line) = self.output.next(timeout)? {
            return Ok(line);
        }
        self.ssh.wait(EXIT_TIMEOUT)?;
        self.ssh.check()?;
        bail!("ssh closed the connection")
    }
}

impl Host for Remote {
    fn call(&mut self, request: Request) -> Result<Reply> {
        if let Some(failure) = &self.failure {
            bail!("{failure}");
        }
        self.send(lines::encode(&request)?.as_bytes());
        let line = self.next_line(REQUEST_TIMEOUT).context("lost the peer");
        let line = line.inspect_err(|error| self.failure = Some(format!("{error:#}")))?;
        let answer: WireReply =
            serde_json::from_str(&line).context("the peer's reply makes no sense")?;
        answer.map_err(|error| anyhow!("on the peer: {error}"))
    }
}

impl Drop for Remote {
    /// Closing its input makes the agent clean up and exit. This waits for that even after a signal.
    fn drop(&mut self) {
        self.input = None;
        let start = Instant::now();
        while matches!(self.ssh.process.try_wait(), Ok(None)) && start.elapsed() < CLEAN_UP_TIMEOUT
        {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

fn ssh_command(ssh: &Ssh, executable: &[u8]) -> Command {
    const SETTINGS: [&str; 5] = [
        // A prompt could never be answered: ssh runs outside the terminal's foreground group.
        "BatchMode=yes",
        "ClearAllForwardings=yes",
        "RemoteCommand=none",
        "ConnectTimeout=20",
        "ServerAliveInterval=5",
    ];
    let mut command = Command::new("ssh");
    command.arg("-T");
    for setting in SETTINGS {
        command.args(["-o", setting]);
    }
    if let Some(path) = &ssh.config {
        command.arg("-F").arg(path);
    }
    command.args(["--", &ssh.host, &start_command(ssh, executable)]);
    // Under sudo, ssh runs as the invoking user, with their keys and configuration.
    if nix::unistd::geteuid().is_root()
        && let Some((uid, gid)) = files::sudo_user()
    {
        command.uid(uid).gid(gid);
    }
    command
}

/// `start.sh` with its arguments, as one line, so that a login shell of any kind passes it to sh.
fn start_command(ssh: &Ssh, executable: &[u8]) -> String {
    let lines = include_str!("start.sh").lines();
    let script = lines.filter(|line| !line.starts_with('#')).join(" ");
    let identity = agent::identity(executable);
    let bytes = executable.len().to_string();
    let binary = ssh.binary.as_deref().unwrap_or_default();
    shell::line(&["sh", "-c", &script, "sh", &identity, &bytes, binary].map(String::from))
}
