//! The commands for programs that we assemble ourselves.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use libbpf_sys as k;
use memmap2::MmapMut;

use super::options;
use crate::sys::loaded::kernel_name;
use crate::sys::{check_errno, new_fd};
use crate::text::{last_lines, until_nul};

const LOG_BYTES: usize = 16 << 20;
const LOG_LINES_SHOWN: usize = 12;

#[derive(Default)]
pub struct LoadOptions<'a> {
    pub program_type: u32,
    pub attach_type: u32,
    pub flags: u32,
    pub name: &'a str,
    pub license: &'a str,
    /// Each is a `struct bpf_insn`.
    pub insns: &'a [[u8; 8]],
    pub btf: Option<BorrowedFd<'a>>,
    pub functions: &'a [k::bpf_func_info],
    pub lines: &'a [k::bpf_line_info],
    /// The BTF of the modules whose kfuncs are called, from slot 1 on.
    pub fd_array: &'a [i32],
}

/// The ids of the programs that [`Program::load`] has loaded.
static LOADED_HERE: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

fn loaded_here() -> MutexGuard<'static, BTreeSet<u32>> {
    LOADED_HERE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn was_loaded_here(program_id: u32) -> bool {
    loaded_here().contains(&program_id)
}

/// A loaded program.
#[derive(Debug)]
pub struct Program {
    fd: OwnedFd,
    pub id: u32,
}

/// The verifier's refusal of a program.
#[derive(Debug)]
pub struct Rejection {
    error: anyhow::Error,
    log_end: String,
}

impl Rejection {
    /// The verifier's own message, which is the last line before its statistics.
    pub fn message(&self) -> &str {
        let mut lines = self.log_end.lines().rev().map(str::trim_start);
        lines
            .find(|line| !line.starts_with("processed "))
            .unwrap_or_default()
    }

    /// The verifier's message if this is a rejection that has one, and otherwise the error on one line.
    pub fn in_brief(error: &anyhow::Error) -> String {
        match error.downcast_ref::<Self>() {
            Some(rejection) if rejection.message().is_empty() => format!("{:#}", rejection.error),
            Some(rejection) => format!("the verifier says \"{}\"", rejection.message()),
            None => format!("{error:#}"),
        }
    }

    /// The offset of the last instruction that the log shows, as in `12: (71) r1 = ...`.
    pub fn last_insn(&self) -> Option<usize> {
        let offset = |line: &str| line.trim_start().split_once(": (")?.0.parse().ok();
        self.log_end.lines().rev().find_map(offset)
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { error, log_end } = self;
        write!(
            out,
            "the verifier rejects it ({error:#}). Its log ends:\n{log_end}"
        )
    }
}

impl std::error::Error for Rejection {}

pub struct TestRun {
    pub returned: u32,
    pub frame: Vec<u8>,
}

impl Program {
    /// A rejection carries the end of the verifier's log.
    pub fn load(load: &LoadOptions) -> Result<Self> {
        let name = CString::new(kernel_name(load.name))?;
        let license = CString::new(load.license)?;
        // Unlike memory from the allocator, which would clear it, this costs nothing until it is written.
        let mut log = MmapMut::map_anon(LOG_BYTES).context("mapping the verifier's log")?;
        // At log level 0, libbpf asks for the log only after a failure.
        let mut options = options!(bpf_prog_load_opts {
            expected_attach_type: load.attach_type,
            prog_flags: load.flags,
            // The verifier returns EAGAIN on any pending signal, even SIGSTOP.
            attempts: 1000,
            log_buf: log.as_mut_ptr().cast(),
            log_size: LOG_BYTES as u32,
        });
        if !load.fd_array.is_empty() {
            options.fd_array = load.fd_array.as_ptr();
        }
        if let Some(btf) = load.btf {
            options.prog_btf_fd = btf.as_raw_fd() as u32;
            options.func_info = load.functions.as_ptr().cast();
            options.func_info_cnt = load.functions.len() as u32;
            options.func_info_rec_size = size_of::<k::bpf_func_info>() as u32;
            options.line_info = load.lines.as_ptr().cast();
            options.line_info_cnt = load.lines.len() as u32;
            options.line_info_rec_size = size_of::<k::bpf_line_info>() as u32;
        }
        let (name, license) = (name.as_ptr(), license.as_ptr());
        let (insns, count) = (load.insns.as_ptr().cast(), load.insns.len() as _);
        // SAFETY: every pointer is to a live buffer of the stated length.
        let returned = unsafe {
            k::bpf_prog_load(load.program_type, name, license, insns, count, &mut options)
        };
        let fd = new_fd("BPF_PROG_LOAD", returned).map_err(|error| {
            match last_lines(&until_nul(&log), LOG_LINES_SHOWN) {
                end if end.is_empty() => error,
                log_end => Rejection { error, log_end }.into(),
            }
        })?;
        let id = libbpf_rs::Program::id_from_fd(fd.as_fd())?;
        loaded_here().insert(id);
        Ok(Self { fd, id })
    }

    pub fn test_run(&self, frame: &[u8]) -> Result<TestRun> {
        self.test_run_with(frame, 0)
    }

    pub fn test_run_with(&self, frame: &[u8], flags: u32) -> Result<TestRun> {
        let mut out = vec![0u8; frame.len() + 4096];
        let mut options = options!(bpf_test_run_opts {
            data_in: frame.as_ptr().cast(),
            data_size_in: frame.len() as u32,
            data_out: out.as_mut_ptr().cast(),
            data_size_out: out.len() as u32,
            repeat: 1,
            flags: flags,
        });
        // SAFETY: both buffers are live and as long as stated.
        check_errno("BPF_PROG_TEST_RUN", unsafe {
            k::bpf_prog_test_run_opts(self.fd.as_raw_fd(), &mut options)
        })?;
        out.truncate(options.data_size_out as usize);
        Ok(TestRun {
            returned: options.retval,
            frame: out,
        })
    }

    /// Runs a raw tracepoint program once, with one argument.
    pub fn call(&self, argument: u64) -> Result<u32> {
        let mut options = options!(bpf_test_run_opts {
            ctx_in: (&raw const argument).cast(),
            ctx_size_in: size_of_val(&argument) as u32,
        });
        // SAFETY: the context is live and as long as stated.
        check_errno("BPF_PROG_TEST_RUN", unsafe {
            k::bpf_prog_test_run_opts(self.fd.as_raw_fd(), &mut options)
        })?;
        Ok(options.retval)
    }

    /// Attached until the returned descriptor closes.
    pub fn attach_raw_tracepoint(&self, name: &std::ffi::CStr) -> Result<OwnedFd> {
        // SAFETY: the name is a C string.
        new_fd("BPF_RAW_TRACEPOINT_OPEN", unsafe {
            k::bpf_raw_tracepoint_open(name.as_ptr(), self.fd.as_raw_fd())
        })
    }

    /// Links to a device in the calling thread's namespace, until the descriptor closes.
    /// A link never replaces another program.
    pub fn link(&self, ifindex: u32, attach_type: u32, flags: u32) -> Result<OwnedFd> {
        let options = options!(bpf_link_create_opts { flags: flags });
        // SAFETY: the options hold no pointers.
        new_fd("BPF_LINK_CREATE", unsafe {
            k::bpf_link_create(self.fd.as_raw_fd(), ifindex as i32, attach_type, &options)
        })
    }

    /// Makes this the program of a link, in place of the one that it has.
    pub fn take_over(&self, link: &OwnedFd) -> Result<()> {
        // SAFETY: the options may be null.
        let returned =
            unsafe { k::bpf_link_update(link.as_raw_fd(), self.fd.as_raw_fd(), std::ptr::null()) };
        check_errno("BPF_LINK_UPDATE", returned).map(drop)
    }
}

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The ids of a device's TCX programs, in the calling thread's namespace.
pub fn tcx_programs(ifindex: u32, attach_type: u32) -> Result<Vec<u32>> {
    let mut ids = vec![0u32; 64];
    let prog_ids = ids.as_mut_ptr();
    let mut options = options!(bpf_prog_query_opts { prog_ids: prog_ids });
    options.__bindgen_anon_1.count = ids.len() as u32;
    // SAFETY: `ids` has room for `count` entries.
    check_errno("BPF_PROG_QUERY", unsafe {
        k::bpf_prog_query_opts(ifindex as i32, attach_type, &mut options)
    })?;
    // SAFETY: both members of the union are u32.
    ids.truncate(unsafe { options.__bindgen_anon_1.count } as usize);
    Ok(ids)
}

/// Whether a program with a higher id than this is loaded.
pub fn has_program_after(id: u32) -> bool {
    let mut next = 0;
    // SAFETY: `next` is writable.
    unsafe { k::bpf_prog_get_next_id(id, &mut next) == 0 }
}

/// The BTF of a loaded module.
pub fn module_btf(module: &str) -> Result<OwnedFd> {
    let mut id = 0;
    loop {
        // SAFETY: `id` is writable.
        let returned = unsafe { k::bpf_btf_get_next_id(id, &mut id) };
        check_errno("BPF_BTF_GET_NEXT_ID", returned)
            .with_context(|| format!("finding the BTF of module {module}"))?;
        // SAFETY: the call takes no pointers.
        let returned = unsafe { k::bpf_btf_get_fd_by_id(id) };
        let Ok(fd) = new_fd("BPF_BTF_GET_FD_BY_ID", returned) else {
            continue;
        };
        let mut name = [0u8; 64];
        let mut info = k::bpf_btf_info {
            name: name.as_mut_ptr() as u64,
            name_len: 64,
            ..Default::default()
        };
        let mut size = size_of_val(&info) as u32;
        // SAFETY: `info` and the name that it points to are writable for the stated sizes.
        let found = unsafe { k::bpf_btf_get_info_by_fd(fd.as_raw_fd(), &mut info, &mut size) } == 0;
        if found && name.get(..info.name_len as usize) == Some(module.as_bytes()) {
            return Ok(fd);
        }
    }
}
