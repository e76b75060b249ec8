use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use pcap_file::pcap::{PcapPacket, PcapWriter};

pub const BINARY: &str = env!("CARGO_BIN_EXE_hookbench");

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .unwrap()
}

pub fn fixture(name: &str) -> PathBuf {
    repository().join("harness/tests/fixtures").join(name)
}

/// Something that `scripts/setup test` has unpacked.
pub fn provided(name: &str) -> PathBuf {
    let path = repository().join("target/provided").join(name);
    assert!(
        path.exists(),
        "{} is missing: run scripts/setup test",
        path.display()
    );
    path
}

pub fn files_under(folder: &Path, ending: &str) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(folder)
        .sort_by_file_name()
        .into_iter()
        .map(Result::unwrap);
    let files = entries
        .filter(|entry| entry.file_type().is_file())
        .map(|entry| entry.into_path());
    files
        .filter(|path| path.to_string_lossy().ends_with(ending))
        .collect()
}

/// A folder to run commands in.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// `result.json` is the sample of format 1, which must open in every release.
    pub fn with_sample() -> Self {
        let scratch = Self::new();
        fs::copy(fixture("format-1.json"), scratch.path("result.json")).unwrap();
        scratch
    }

    /// With `tests/bpf/NAME.c` compiled to `NAME.o`.
    pub fn with_object(name: &str) -> Self {
        let scratch = Self::new();
        scratch.compile(name, "-g");
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn write_capture(&self, name: &str, frames: impl IntoIterator<Item = Vec<u8>>) {
        let mut bytes = Vec::new();
        let mut writer = PcapWriter::new(&mut bytes).unwrap();
        for frame in frames {
            let packet = PcapPacket::new(Duration::ZERO, frame.len() as u32, &frame);
            writer.write_packet(&packet.unwrap()).unwrap();
        }
        self.write(name, bytes);
    }

    /// Compiles `tests/bpf/NAME.c` to `NAME.o`.
    pub fn compile(&self, name: &str, flags: &str) {
        let source = repository().join(format!("harness/tests/bpf/{name}.c"));
        self.compile_file(&source, flags, &format!("{name}.o"));
    }

    pub fn compile_file(&self, source: &Path, flags: &str, object: &str) {
        let source = source.display();
        let top = repository().display();
        let headers = hookbench_programs::LIBBPF_HEADERS;
        let includes = format!(
            "-I'{top}/programs/bpf' -I'{headers}' -idirafter /usr/include/$(uname -m)-linux-gnu"
        );
        self.sh(&format!(
            "clang -target bpf -O2 {flags} {includes} -c '{source}' -o {object}"
        ))
        .ok();
    }

    /// Compiles `tests/preload/NAME.c` to `NAME.so`.
    pub fn compile_preload(&self, name: &str) {
        let source = repository().join(format!("harness/tests/preload/{name}.c"));
        let source = source.display();
        self.sh(&format!("cc -shared -fPIC -o {name}.so '{source}' -ldl"))
            .ok();
    }

    /// Starts a shell command, with hookbench, netperf and the newer QEMU on its PATH.
    pub fn start(&self, script: &str) -> Running {
        let netperf = repository().join("target/provided/netperf/usr/bin");
        let qemu = repository().join("target/provided/qemu/bin");
        let folders = [Path::new(BINARY).parent().unwrap().into(), netperf, qemu];
        let path = std::env::join_paths(
            folders
                .into_iter()
                .chain(std::env::split_paths(&std::env::var_os("PATH").unwrap())),
        );
        let [stdout, stderr] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", script])
            .current_dir(self.0.path())
            .env("PATH", path.unwrap())
            .env_remove("SUDO_UID");
        command
            .env("HOOKBENCH_JOURNAL", self.path("journal"))
            .stdin(Stdio::null());
        let child = command
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap())
            .spawn()
            .unwrap();
        Running {
            script: script.into(),
            child,
            stdout,
            stderr,
        }
    }

    pub fn sh(&self, script: &str) -> Outcome {
        self.start(script).finish()
    }

    /// What a terminal shows of a shell command that succeeds.
    pub fn on_a_terminal(&self, script: &str) -> String {
        let script = shell_words::quote(script);
        let shown = self.sh(&format!("SHELL=/bin/sh script -qec {script} /dev/null"));
        shown.ok().replace('\r', "")
    }

    pub fn hookbench(&self, arguments: &str) -> Outcome {
        self.sh(&format!("exec hookbench {arguments}"))
    }

    /// The figures of a short measurement.
    pub fn measure(&self, arguments: &str) -> Figures {
        self.hookbench(&format!(
            "{arguments} --rounds 3 --format csv -o result.json"
        ))
        .figures()
    }
}

pub struct Running {
    script: String,
    child: Child,
    stdout: tempfile::NamedTempFile,
    stderr: tempfile::NamedTempFile,
}

impl Running {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn finish(mut self) -> Outcome {
        let status = eventually(&self.script, || self.child.try_wait().unwrap());
        let [stdout, stderr] = [&self.stdout, &self.stderr]
            .map(|file| String::from_utf8_lossy(&fs::read(file).unwrap()).into());
        Outcome {
            script: self.script.clone(),
            code: status.code(),
            stdout,
            stderr,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

/// Waits for an answer. The limit is against hangs, and is no measure of speed.
pub fn eventually<T>(what: &str, mut answer: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(answer) = answer() {
            return answer;
        }
        assert!(
            start.elapsed() < Duration::from_secs(300),
            "gave up waiting for: {what}"
        );
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Does `work` for each item at once. A guest keeps one CPU busy, and most machines have more.
pub fn side_by_side<T: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) + Sync) {
    std::thread::scope(|scope| {
        for item in items {
            scope.spawn(|| work(item));
        }
    });
}

/// For the calling thread, and so for the commands that it starts.
pub fn private_mounts() {
    use nix::mount::{MsFlags, mount};
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
    let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
    mount(None::<&str>, "/", None::<&str>, private, None::<&str>).unwrap();
}

pub fn signal(pid: u32, signal: nix::sys::signal::Signal) {
    let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid as i32), signal);
}

/// The descendants of a process that have this name.
pub fn descendants(pid: u32, name: &str) -> Vec<u32> {
    let field = |pid: u32, name: &str| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status
            .lines()
            .find_map(|line| Some(line.strip_prefix(name)?.trim().to_string()))
    };
    let ancestors = |pid: u32| {
        std::iter::successors(Some(pid), move |&pid| field(pid, "PPid:")?.parse().ok()).skip(1)
    };
    let all = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    all.filter(|&other| {
        field(other, "Name:").is_some_and(|found| found.starts_with(name))
            && ancestors(other).any(|a| a == pid)
    })
    .collect()
}

pub fn is_gone(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .map_or(true, |status| status.contains("zombie"))
}

#[derive(Debug)]
#[must_use]
pub struct Outcome {
    script: String,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn ok(self) -> String {
        self.exits(0, &[]).stdout
    }

    /// Looks for each phrase in either stream, however it was wrapped.
    #[track_caller]
    pub fn exits(self, code: i32, phrases: &[&str]) -> Self {
        let is_right = self.code == Some(code) && phrases.iter().all(|phrase| self.says(phrase));
        assert!(
            is_right,
            "`{}` gave {:?}, not {code} with {phrases:?}:\n{}\n{}",
            self.script, self.code, self.stdout, self.stderr
        );
        self
    }

    #[track_caller]
    pub fn expect(self, code: i32, phrases: &[&str]) {
        drop(self.exits(code, phrases));
    }

    /// Of `check`, for a program of which these settings may leave most unreached.
    #[track_caller]
    pub fn finds_no_difference(self, phrases: &[&str]) {
        let (code, result) = match self.code {
            Some(4) => (4, "result: couldn't tell: most of the program never ran"),
            _ => (0, "result: agree"),
        };
        self.expect(code, &[&[result, "sent, 0 differ"], phrases].concat());
    }

    pub fn says(&self, phrase: &str) -> bool {
        self.stdout
            .split_whitespace()
            .chain(self.stderr.split_whitespace())
            .collect::<Vec<_>>()
            .join(" ")
            .contains(phrase)
    }

    #[track_caller]
    pub fn figures(self) -> Figures {
        let Self { stdout, stderr, .. } = self.exits(0, &[]);
        Figures {
            rows: csv::Reader::from_reader(stdout.as_bytes())
                .into_records()
                .map(Result::unwrap)
                .collect(),
            stderr,
        }
    }
}

pub struct Figures {
    pub rows: Vec<csv::StringRecord>,
    pub stderr: String,
}

impl Figures {
    /// The rows of the cases that have all these settings.
    pub fn case(&self, settings: &str) -> Self {
        let has_all = |row: &&csv::StringRecord| {
            settings
                .split(' ')
                .all(|wanted| row[3].split(' ').any(|found| found == wanted))
        };
        Self {
            rows: self.rows.iter().filter(has_all).cloned().collect(),
            stderr: self.stderr.clone(),
        }
    }

    /// `figure` is a side, a metric and a stat. The side may be left out for the receiver.
    pub fn find(&self, arm: &str, figure: &str) -> Option<f64> {
        self.row(arm, "", figure).map(|row| row[6].parse().unwrap())
    }

    pub fn row(&self, arm: &str, versus: &str, figure: &str) -> Option<&csv::StringRecord> {
        let is_it = |row: &&csv::StringRecord| {
            &row[0] == arm
                && &row[1] == versus
                && format!("{} {} {}", &row[2], &row[4], &row[5]).trim_start_matches("receiver ")
                    == figure
        };
        let found: Vec<_> = self.rows.iter().filter(is_it).collect();
        // A case that the CPUs' distance has split has its one audit in each part.
        let matches = found.iter().all(|row| row[6] == found[0][6]);
        assert!(matches, "{arm} {figure} is in several cases");
        found.first().copied()
    }

    #[track_caller]
    pub fn get(&self, arm: &str, figure: &str) -> f64 {
        self.find(arm, figure)
            .unwrap_or_else(|| panic!("{arm} has no {figure}\n{}", self.stderr))
    }

    /// A count as a share of the receiver's skbs.
    #[track_caller]
    pub fn share(&self, arm: &str, figure: &str) -> f64 {
        self.get(arm, figure) / self.get(arm, "skbs seen")
    }

    /// What holds at MTU 1500 with wire offloads, on every kernel.
    #[track_caller]
    pub fn assert_copies(&self) {
        assert!(self.share("xdpgeneric", "skbs copied") > 0.99);
        for arm in ["xdpgeneric", "xdpgeneric-nolinear", "cls_bpf"] {
            assert!(
                arm == "xdpgeneric" || self.share(arm, "skbs copied") < 0.01,
                "{arm}"
            );
            assert!(self.get(arm, "length max") <= 1514.0, "{arm}");
        }
    }
}
