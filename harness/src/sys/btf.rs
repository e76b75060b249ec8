//! libbpf's BTF reader and writer. libbpf-rs can't edit BTF, nor read it from memory.

use std::ffi::{CStr, CString};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use anyhow::{Context, Result};
use libbpf_sys as k;

use super::check;

pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

pub struct Btf(NonNull<k::btf>);

impl Btf {
    fn own(call: &'static str, pointer: *mut k::btf) -> Result<Self> {
        NonNull::new(pointer)
            .map(Self)
            .ok_or_else(std::io::Error::last_os_error)
            .context(call)
    }

    pub fn empty() -> Result<Self> {
        // SAFETY: the call takes no arguments.
        Self::own("btf__new_empty", unsafe { k::btf__new_empty() })
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        // SAFETY: libbpf copies the bytes, which are as long as stated.
        Self::own("btf__new", unsafe {
            k::btf__new(bytes.as_ptr().cast(), bytes.len() as u32)
        })
    }

    /// # Safety
    /// `btf` is null or points to a live libbpf BTF.
    pub unsafe fn bytes_at(btf: *const k::btf) -> Option<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the caller vouches for `btf`.
        let data = (!btf.is_null()).then(|| unsafe { k::btf__raw_data(btf, &mut size) })?;
        // SAFETY: libbpf returned `size` readable bytes.
        (!data.is_null())
            .then(|| unsafe { std::slice::from_raw_parts(data.cast(), size as usize) }.to_vec())
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        // SAFETY: we own a live BTF.
        unsafe { Self::bytes_at(self.0.as_ptr()) }.unwrap_or_default()
    }

    pub fn kernel() -> Result<Self> {
        // SAFETY: the call takes no arguments.
        Self::own("reading the kernel's BTF", unsafe {
            k::btf__load_vmlinux_btf()
        })
    }

    /// The id of a function in a module, when `self` is the kernel's BTF.
    pub fn module_function(&self, module: &str, function: &str) -> Option<u32> {
        let module = CString::new(module).ok()?;
        // SAFETY: the name is a C string, and the split BTF is dropped before its base.
        let split = unsafe { k::btf__load_module_btf(module.as_ptr(), self.0.as_ptr()) };
        Self::own("btf__load_module_btf", split)
            .ok()?
            .find(k::BTF_KIND_FUNC, function)
    }

    pub fn find(&self, kind: u32, name: &str) -> Option<u32> {
        let name = CString::new(name).ok()?;
        // SAFETY: the BTF is live and the name is a C string.
        unsafe { k::btf__find_by_name_kind(self.0.as_ptr(), name.as_ptr(), kind) }
            .try_into()
            .ok()
    }

    pub fn string(&self, offset: u32) -> String {
        // SAFETY: libbpf checks the offset.
        let text = unsafe { k::btf__name_by_offset(self.0.as_ptr(), offset) };
        // SAFETY: a string that libbpf returns ends inside the BTF.
        let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
        text.unwrap_or_default().to_string_lossy().into_owned()
    }

    /// A type as 32-bit words: name, info, size or referent, then its members or parameters.
    pub fn words(&self, id: u32) -> Option<&[u32]> {
        // SAFETY: libbpf checks the id.
        let head = unsafe { k::btf__type_by_id(self.0.as_ptr(), id).as_ref() }?;
        let entries = (head.info & 0xffff) as usize;
        let words = 3 + match kind(head.info) {
            k::BTF_KIND_STRUCT | k::BTF_KIND_UNION | k::BTF_KIND_ENUM64 | k::BTF_KIND_DATASEC => {
                3 * entries
            }
            k::BTF_KIND_FUNC_PROTO | k::BTF_KIND_ENUM => 2 * entries,
            k::BTF_KIND_ARRAY => 3,
            k::BTF_KIND_INT => 1,
            _ => 0,
        };
        // SAFETY: libbpf checked on parsing that a type's entries follow it.
        Some(unsafe { std::slice::from_raw_parts((&raw const *head).cast(), words) })
    }

    /// The struct or prototype that a type leads to through variables, pointers and qualifiers.
    pub fn underlying(&self, mut id: u32) -> Option<&[u32]> {
        for _ in 0..32 {
            let words = self.words(id)?;
            match kind(words[1]) {
                k::BTF_KIND_STRUCT | k::BTF_KIND_FWD | k::BTF_KIND_FUNC_PROTO => {
                    return Some(words);
                }
                k::BTF_KIND_PTR | k::BTF_KIND_TYPEDEF..=k::BTF_KIND_FUNC => id = words[2],
                k::BTF_KIND_VAR | k::BTF_KIND_TYPE_TAG => id = words[2],
                _ => break,
            }
        }
        None
    }

    /// The name of the struct that a function's first parameter points to.
    pub fn first_parameter(&self, function: &str) -> Option<String> {
        let prototype = self.underlying(self.find(k::BTF_KIND_FUNC, function)?)?;
        Some(self.string(self.underlying(*prototype.get(4)?)?[0]))
    }

    /// The byte offset of a member of the struct or struct variable `name`.
    pub fn member_offset(&self, kind: u32, name: &str, member: &str) -> Option<u64> {
        let mut members = self.underlying(self.find(kind, name)?)?[3..].chunks_exact(3);
        members
            .find(|entry| self.string(entry[0]) == member)
            .map(|entry| u64::from(entry[2] & 0xff_ffff) / 8)
    }

    /// Each `btf_decl_tag` as its text and the name of what it is on.
    pub fn tags(&self) -> Vec<(String, String)> {
        let all = (1..).map_while(|id| self.words(id));
        let tags = all.filter(|words| kind(words[1]) == k::BTF_KIND_DECL_TAG);
        tags.filter_map(|tag| Some((self.string(tag[0]), self.string(self.words(tag[2])?[0]))))
            .collect()
    }

    /// The number that a map's definition gives with `__uint(field, number)`.
    pub fn map_field(&self, map: &str, field: &str) -> Option<u32> {
        let mut members = self.underlying(self.find(k::BTF_KIND_VAR, map)?)?[3..].chunks_exact(3);
        let pointer = self.words(members.find(|entry| self.string(entry[0]) == field)?[1])?;
        let array = self.words(pointer[2])?;
        (kind(array[1]) == k::BTF_KIND_ARRAY).then(|| array[5])
    }

    /// Makes a map's definition say `__uint(field, 0)`. Returns whether it had that field.
    pub fn zero_map_field(&mut self, map: &str, field: &str) -> Result<bool> {
        let Some(definition) = self
            .find(k::BTF_KIND_VAR, map)
            .and_then(|id| self.underlying(id))
        else {
            return Ok(false);
        };
        let mut members = definition[3..].chunks_exact(3);
        let Some(member) = members.position(|entry| self.string(entry[0]) == field) else {
            return Ok(false);
        };
        let btf = self.0.as_ptr();
        // SAFETY: the BTF is live and ours to change; the name is a C string.
        let zero = check("btf__add_ptr", unsafe {
            let int = k::btf__add_int(btf, c"int".as_ptr(), 4, k::BTF_INT_SIGNED as i32);
            k::btf__add_ptr(btf, k::btf__add_array(btf, int, int, 0))
        })?;
        // Adding types has moved the others, and made them writable.
        let definition = self
            .find(k::BTF_KIND_VAR, map)
            .and_then(|id| self.underlying(id));
        let member_type =
            &raw const definition.context("the map's type is gone")?[3 + 3 * member + 1];
        // SAFETY: it points into libbpf's own writable copy, to which no reference is left.
        unsafe { *member_type.cast_mut() = zero as u32 };
        Ok(true)
    }

    pub fn add_string(&mut self, text: &str) -> Result<u32> {
        let text = CString::new(text)?;
        // SAFETY: the BTF is live and ours to change; the text is a C string.
        Ok(check("btf__add_str", unsafe {
            k::btf__add_str(self.0.as_ptr(), text.as_ptr())
        })? as u32)
    }

    pub fn rename(&mut self, kind: u32, from: &str, to: &str) -> Result<()> {
        let name = self.add_string(to)?;
        while let Some(id) = self.find(kind, from) {
            // SAFETY: the id was just found, and adding a string made the types writable.
            unsafe { (*k::btf__type_by_id(self.0.as_ptr(), id).cast_mut()).name_off = name };
        }
        Ok(())
    }

    /// Adds `static int name(void)`. The verifier doesn't hold a static function to its type.
    pub fn add_static_function(&mut self, name: &str) -> Result<u32> {
        let (btf, name) = (self.0.as_ptr(), CString::new(name)?);
        // SAFETY: the BTF is live and ours to change; the names are C strings.
        let id = unsafe {
            let int = k::btf__add_int(btf, c"int".as_ptr(), 4, k::BTF_INT_SIGNED as i32);
            let prototype = k::btf__add_func_proto(btf, int);
            k::btf__add_func(btf, name.as_ptr(), k::BTF_FUNC_STATIC, prototype)
        };
        Ok(check("btf__add_func", id)? as u32)
    }

    /// Adds `int name(struct context *)`, as the type of a program.
    pub fn add_program(&mut self, name: &str, context: &str) -> Result<u32> {
        let (btf, name, context) = (self.0.as_ptr(), CString::new(name)?, CString::new(context)?);
        // SAFETY: the BTF is live and ours to change; the names are C strings.
        let id = unsafe {
            let int = k::btf__add_int(btf, c"int".as_ptr(), 4, k::BTF_INT_SIGNED as i32);
            let pointer = k::btf__add_ptr(btf, k::btf__add_struct(btf, context.as_ptr(), 0));
            let prototype = k::btf__add_func_proto(btf, int);
            k::btf__add_func_param(btf, c"context".as_ptr(), pointer);
            k::btf__add_func(btf, name.as_ptr(), k::BTF_FUNC_GLOBAL, prototype)
        };
        Ok(check("btf__add_func", id)? as u32)
    }

    pub fn load(&mut self) -> Result<()> {
        // SAFETY: the BTF is live.
        check("BPF_BTF_LOAD", unsafe {
            k::btf__load_into_kernel(self.0.as_ptr())
        })
        .map(drop)
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the BTF is live.
        let fd = unsafe { k::btf__fd(self.0.as_ptr()) };
        // SAFETY: the BTF keeps its descriptor open until it is freed.
        (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })
    }
}

pub fn kind(info: u32) -> u32 {
    info >> 24 & 0x1f
}

impl Drop for Btf {
    fn drop(&mut self) {
        // SAFETY: we own it, and nothing uses it afterwards.
        unsafe { k::btf__free(self.0.as_ptr()) }
    }
}
