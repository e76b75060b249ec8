//! The bpf(2) commands for maps, and for programs that we assemble ourselves.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use libbpf_rs::{MapCore, MapHandle, MapType};
use libbpf_sys as k;
use memmap2::MmapMut;

use super::loaded::kernel_name;
use super::{Mapping, check_errno, new_fd};
use crate::text::{last_lines, until_nul};

/// The key of an array's first entry.
pub const FIRST_KEY: [u8; 4] = 0u32.to_ne_bytes();
const LOG_BYTES: usize = 16 << 20;
const LOG_LINES_SHOWN: usize = 12;

/// An options struct of libbpf's, zeroed but for its size and the given fields.
#[macro_export]
macro_rules! options {
    ($kind:ident { $($field:ident: $value:expr),* $(,)? }) => {
        libbpf_sys::$kind {
            sz: size_of::<libbpf_sys::$kind>() as _,
            $($field: $value,)*
            ..Default::default()
        }
    };
}
pub use options;

pub fn fd(object: &impl AsFd) -> i32 {
    object.as_fd().as_raw_fd()
}

/// Creates a map whose one entry has the key [`FIRST_KEY`].
pub fn one_entry_map(kind: MapType, value_bytes: usize) -> Result<MapHandle> {
    one_entry_map_with(kind, value_bytes, 0)
}

/// Creates an array of one value, and maps that value into memory.
pub fn mapped_value(value_bytes: usize) -> Result<(MapHandle, Mapping)> {
    let map = one_entry_map_with(MapType::Array, value_bytes, k::BPF_F_MMAPABLE)?;
    Mapping::of(&map, value_bytes).map(|memory| (map, memory))
}

fn one_entry_map_with(kind: MapType, value_bytes: usize, flags: u32) -> Result<MapHandle> {
    let options = options!(bpf_map_create_opts { map_flags: flags });
    let (key, value) = (FIRST_KEY.len() as u32, value_bytes as u32);
    let map = MapHandle::create(kind, Some("hookbench"), key, value, 1, &options);
    Ok(map?)
}

/// Writes many entries in one call. `keys` and `values` hold `count` each, as the kernel lays them out.
pub fn update_batch(map: &MapHandle, keys: &[u8], values: &[u8], count: usize) -> Result<()> {
    assert!(
        keys.len() == count * map.key_size() as usize && values.len() == count * value_stride(map)?
    );
    let (keys, values) = (keys.as_ptr().cast(), values.as_ptr().cast());
    let (mut count, options) = (count as u32, options!(bpf_map_batch_opts {}));
    // SAFETY: both buffers have just been checked to hold `count` entries.
    let returned = unsafe { k::bpf_map_update_batch(fd(map), keys, values, &mut count, &options) };
    check_errno("BPF_MAP_UPDATE_BATCH", returned).map(drop)
}

/// A Bloom filter, a queue and a stack have no keys, and the kernel then insists on a null pointer.
fn key_pointer(key: &[u8]) -> *const std::ffi::c_void {
    key.first()
        .map_or(std::ptr::null(), |_| key.as_ptr().cast())
}

/// Writes one entry. Unlike libbpf-rs, this keeps the errno and takes a per-CPU map's values flat.
pub fn update(map: &MapHandle, key: &[u8], value: &[u8]) -> Result<()> {
    assert!(key.len() == map.key_size() as usize && value.len() == value_stride(map)?);
    let (key, value) = (key_pointer(key), value.as_ptr().cast());
    // SAFETY: both buffers have just been checked to hold an entry.
    let returned = unsafe { k::bpf_map_update_elem(fd(map), key, value, 0) };
    check_errno("BPF_MAP_UPDATE_ELEM", returned).map(drop)
}

/// Puts a program into a program array, or a map into a map of maps.
pub fn update_fd(map: &MapHandle, key: &[u8], object: impl AsFd) -> Result<()> {
    let is_fit = key.len() == map.key_size() as usize && value_stride(map)? == size_of::<i32>();
    anyhow::ensure!(is_fit, "the map has the wrong size of key or value");
    update(map, key, &fd(&object).to_ne_bytes())
}

/// The value of one entry, as [`update`] takes it.
pub fn lookup(map: &MapHandle, key: &[u8]) -> Result<Option<Vec<u8>>> {
    assert!(key.len() == map.key_size() as usize);
    let mut value = vec![0; value_stride(map)?];
    let (key, out) = (key_pointer(key), value.as_mut_ptr().cast());
    // SAFETY: both buffers have the size of an entry.
    let returned = unsafe { k::bpf_map_lookup_elem(fd(map), key, out) };
    if returned == -libc::ENOENT {
        return Ok(None);
    }
    check_errno("BPF_MAP_LOOKUP_ELEM", returned).map(|_| Some(value))
}

/// The map that a map of maps holds at this key.
pub fn inner_map(outer: &MapHandle, key: &[u8]) -> Option<MapHandle> {
    let id = lookup(outer, key).ok()??;
    MapHandle::from_map_id(bytemuck::pod_read_unaligned(&id)).ok()
}

/// The value of an array's first entry, as a vector.
pub fn first_value<T: bytemuck::Pod>(map: &MapHandle) -> Result<Vec<T>> {
    let bytes = lookup(map, &FIRST_KEY)?.context("the array has no value")?;
    Ok(bytemuck::pod_collect_to_vec(&bytes))
}

/// Zeroes the value of an array that has one entry.
pub fn clear(map: &MapHandle) -> Result<()> {
    update(map, &FIRST_KEY, &vec![0; value_stride(map)?])
}

/// Calls `each` with every key and value of a hash map, an array or an LPM trie.
pub fn read_batches(map: &MapHandle, mut each: impl FnMut(&[u8], &[u8])) -> Result<()> {
    const BATCH_BYTES: usize = 1 << 20;
    /// A hash map returns whole buckets only, and fails if one doesn't fit.
    const MIN_BATCH: usize = 64;
    let (key_bytes, value_bytes) = (map.key_size() as usize, value_stride(map)?);
    let room = (BATCH_BYTES / (key_bytes + value_bytes)).max(MIN_BATCH);
    let room = room.min(map.max_entries() as usize);
    let mut keys = vec![0; room * key_bytes];
    let mut values = vec![0; room * value_bytes];
    let mut cursor = vec![0u8; key_bytes.max(size_of::<u64>())];
    let options = options!(bpf_map_batch_opts {});
    let mut from = std::ptr::null_mut();
    loop {
        let mut count = room as u32;
        let to = cursor.as_mut_ptr().cast();
        // SAFETY: the buffers have room for `count` entries, and the cursor for a key or a bucket's number.
        let returned = unsafe {
            let (keys, values) = (keys.as_mut_ptr().cast(), values.as_mut_ptr().cast());
            k::bpf_map_lookup_batch(fd(map), from, to, keys, values, &mut count, &options)
        };
        let is_last = returned == -libc::ENOENT;
        if !is_last {
            check_errno("BPF_MAP_LOOKUP_BATCH", returned)?;
        }
        let entries = keys.chunks(key_bytes).zip(values.chunks(value_bytes));
        for (key, value) in entries.take(count as usize) {
            each(key, value);
        }
        if is_last {
            return Ok(());
        }
        from = to;
    }
}

/// The same for up to `count` entries of an array, from the index `first` on.
pub fn read_range(
    map: &MapHandle,
    first: u32,
    mut count: u32,
    mut each: impl FnMut(&[u8], &[u8]),
) -> Result<()> {
    assert_eq!(map.key_size() as usize, FIRST_KEY.len());
    let stride = value_stride(map)?;
    let (mut keys, mut values) = (
        vec![FIRST_KEY; count as usize],
        vec![0u8; count as usize * stride],
    );
    // A batch begins after the key that it is given.
    let (mut before, mut cursor) = (first.checked_sub(1), 0u32);
    let from = before
        .as_mut()
        .map_or(std::ptr::null_mut(), |key| std::ptr::from_mut(key).cast());
    // SAFETY: the buffers have room for `count` entries, and both cursors for a key.
    let returned = unsafe {
        let (keys, values, to) = (
            keys.as_mut_ptr().cast(),
            values.as_mut_ptr().cast(),
            (&raw mut cursor).cast(),
        );
        k::bpf_map_lookup_batch(
            fd(map),
            from,
            to,
            keys,
            values,
            &mut count,
            &options!(bpf_map_batch_opts {}),
        )
    };
    if returned != -libc::ENOENT {
        check_errno("BPF_MAP_LOOKUP_BATCH", returned)?;
    }
    for (key, value) in keys.iter().zip(values.chunks(stride)).take(count as usize) {
        each(key, value);
    }
    Ok(())
}

/// A per-CPU map has a value for each possible CPU.
pub fn value_stride(map: &MapHandle) -> Result<usize> {
    Ok(match map.map_type().is_percpu() {
        true => padded_value_bytes(map) * libbpf_rs::num_possible_cpus()?,
        false => padded_value_bytes(map),
    })
}

/// Each CPU's value in a per-CPU map is padded to 8 bytes.
pub fn padded_value_bytes(map: &MapHandle) -> usize {
    let alignment = if map.map_type().is_percpu() { 8 } else { 1 };
    (map.value_size() as usize).next_multiple_of(alignment)
}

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
