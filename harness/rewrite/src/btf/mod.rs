//! BTF, read through libbpf-rs and edited through libbpf, since libbpf-rs can't edit it.

mod variables;

use std::ffi::{CStr, CString, OsStr};
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Context, Result};
use libbpf_rs::AsRawLibbpf;
use libbpf_rs::btf::types::{Array, DeclTag, Enum, FuncProto, MemberAttr, Struct, StructMember};
use libbpf_rs::btf::{BtfKind, BtfType, TypeId};
use libbpf_sys as k;

use hookbench_base::error::check;
use hookbench_base::files::memory_file;

pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
/// BTF may refer to itself, and a real type nests far less deeply.
pub const DEEPEST: usize = 32;

/// Every edit takes `&mut self`, so none can move a type that is still borrowed.
pub struct Btf(libbpf_rs::Btf<'static>);

impl Btf {
    pub fn empty() -> Result<Self> {
        // SAFETY: the new BTF is null or live, and is freed after its last use.
        let bytes = unsafe {
            let empty = k::btf__new_empty();
            let bytes = Self::bytes_at(empty);
            k::btf__free(empty);
            bytes
        };
        Self::parse(&bytes.context("btf__new_empty")?)
    }

    /// libbpf-rs reads bare BTF only from a path.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut file = memory_file()?;
        file.write_all(bytes)?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        Ok(Self(libbpf_rs::Btf::from_path(path)?))
    }

    fn raw(&self) -> *mut k::btf {
        self.0.as_libbpf_object().as_ptr()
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
        unsafe { Self::bytes_at(self.raw()) }.unwrap_or_default()
    }

    pub fn kernel() -> Result<Self> {
        let btf = libbpf_rs::Btf::from_vmlinux();
        btf.map(Self).context("reading the kernel's BTF")
    }

    pub fn of_program(id: u32) -> Result<Self> {
        Ok(Self(libbpf_rs::Btf::from_prog_id(id)?))
    }

    pub fn with_id(id: u32) -> Result<Self> {
        // SAFETY: the BTF is null or live, and is freed after its last use.
        let bytes = unsafe {
            let loaded = k::btf__load_from_kernel_by_id(id);
            let bytes = Self::bytes_at(loaded);
            k::btf__free(loaded);
            bytes
        };
        Self::parse(&bytes.context("btf__load_from_kernel_by_id")?)
    }

    /// The id of a function in a module, when `self` is the kernel's BTF.
    pub fn module_function(&self, module: &str, function: &str) -> Option<u32> {
        let (module, function) = (CString::new(module).ok()?, CString::new(function).ok()?);
        // SAFETY: the base is live and the name is a C string.
        let split = unsafe { k::btf__load_module_btf(module.as_ptr(), self.raw()) };
        if split.is_null() {
            return None;
        }
        // SAFETY: the split BTF is live, and is freed after its last use and before its base.
        unsafe {
            let id = k::btf__find_by_name_kind(split, function.as_ptr(), k::BTF_KIND_FUNC);
            k::btf__free(split);
            id.try_into().ok()
        }
    }

    pub fn get(&self, id: TypeId) -> Option<BtfType<'_>> {
        self.0.type_by_id(id)
    }

    /// libbpf-rs's `type_by_name` stops at the first type of that name, whatever its kind.
    pub fn find(&self, kind: BtfKind, name: &str) -> Option<TypeId> {
        let name = CString::new(name).ok()?;
        // SAFETY: the BTF is live and the name is a C string.
        let id = unsafe { k::btf__find_by_name_kind(self.raw(), name.as_ptr(), kind as u32) };
        u32::try_from(id).ok().map(TypeId::from)
    }

    pub fn name_of(&self, id: TypeId) -> String {
        text(self.get(id).and_then(|found| found.name()))
    }

    /// Empty if there is no enum of that name.
    pub fn enum_values(&self, name: &str) -> Vec<(String, i64)> {
        let found = self.find(BtfKind::Enum, name).and_then(|id| self.get(id));
        let found = found.and_then(|found| Enum::try_from(found).ok());
        let members = found.iter().flat_map(|found| found.iter());
        members.map(|of| (text(of.name), of.value)).collect()
    }

    pub fn string(&self, offset: u32) -> String {
        // SAFETY: libbpf checks the offset.
        let text = unsafe { k::btf__name_by_offset(self.raw(), offset) };
        // SAFETY: a string that libbpf returns ends inside the BTF.
        let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
        text.unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The struct or prototype that a type leads to through variables, pointers and qualifiers.
    pub fn underlying(&self, id: TypeId) -> Option<BtfType<'_>> {
        let ends = [BtfKind::Struct, BtfKind::Fwd, BtfKind::FuncProto];
        std::iter::successors(self.get(id), BtfType::next_type)
            .take(DEEPEST)
            .find(|found| ends.contains(&found.kind()))
    }

    /// The name of the struct that a function's first parameter points to.
    pub fn first_parameter(&self, function: &str) -> Option<String> {
        let prototype = self.underlying(self.find(BtfKind::Func, function)?)?;
        let parameter = FuncProto::try_from(prototype).ok()?.get(0)?;
        Some(text(self.underlying(parameter.ty)?.name()))
    }

    pub fn parameter_count(&self, function: &str) -> Option<usize> {
        let prototype = self.underlying(self.find(BtfKind::Func, function)?)?;
        Some(FuncProto::try_from(prototype).ok()?.len())
    }

    pub fn is_volatile(&self, variable: &str) -> bool {
        let variable = self
            .find(BtfKind::Var, variable)
            .and_then(|id| self.get(id));
        let contained = |found: &BtfType<'_>| match Array::try_from(*found) {
            Ok(array) => self.get(array.ty()),
            Err(_) => self.get(found.next_type()?.type_id()),
        };
        let mut chain = std::iter::successors(variable, contained).take(DEEPEST);
        chain.any(|found| found.kind() == BtfKind::Volatile)
    }

    /// The struct `name`, or that of the variable `name`.
    fn structure(&self, kind: BtfKind, name: &str) -> Option<Struct<'_>> {
        self.underlying(self.find(kind, name)?)?.try_into().ok()
    }

    fn member(&self, kind: BtfKind, name: &str, member: &str) -> Option<StructMember<'_>> {
        let structure = self.structure(kind, name)?;
        structure.get(position(&structure, member)?)
    }

    /// The byte offset of a member of the struct or struct variable `name`.
    pub fn member_offset(&self, kind: BtfKind, name: &str, member: &str) -> Option<u64> {
        let (MemberAttr::Normal { offset } | MemberAttr::BitField { offset, .. }) =
            self.member(kind, name, member)?.attr;
        Some(u64::from(offset) / 8)
    }

    /// Each `btf_decl_tag` as its text and the name of what it is on.
    pub fn tags(&self) -> Vec<(String, String)> {
        let tags = self.0.type_by_kind::<DeclTag>();
        tags.filter_map(|tag| Some((text(tag.name()), text(tag.next_type()?.name()))))
            .collect()
    }

    /// The number that a map's definition gives with `__uint(field, number)`, which declares a
    /// pointer to an array of that length.
    pub fn map_field(&self, map: &str, field: &str) -> Option<u32> {
        let pointer = self.get(self.member(BtfKind::Var, map, field)?.ty)?;
        let array = Array::try_from(pointer.next_type()?).ok()?;
        array.capacity().try_into().ok()
    }

    /// The size of the type that it gives with `__type(field, ...)`, which declares a pointer to that.
    pub fn map_type_size(&self, map: &str, field: &str) -> Option<u32> {
        let pointer = self.get(self.member(BtfKind::Var, map, field)?.ty)?;
        let id = pointer.next_type()?.type_id();
        // SAFETY: the BTF is live, and libbpf checks the id.
        unsafe { k::btf__resolve_size(self.raw(), id.into()) }
            .try_into()
            .ok()
    }

    /// Makes a map's definition say `__uint(field, 0)`. Returns whether it had that field.
    pub fn zero_map_field(&mut self, map: &str, field: &str) -> Result<bool> {
        let place = self
            .structure(BtfKind::Var, map)
            .and_then(|definition| Some((definition.type_id(), position(&definition, field)?)));
        let Some((definition, index)) = place else {
            return Ok(false);
        };
        let btf = self.raw();
        // SAFETY: the BTF is live and ours to change; the name is a C string.
        let zero = check("btf__add_ptr", unsafe {
            let int = k::btf__add_int(btf, c"int".as_ptr(), 4, k::BTF_INT_SIGNED as i32);
            k::btf__add_ptr(btf, k::btf__add_array(btf, int, int, 0))
        })?;
        // SAFETY: types were just added, and a struct's members follow it, `index` among them.
        unsafe {
            let members = self.type_mut(definition).add(1).cast::<k::btf_member>();
            (*members.add(index)).type_ = zero as u32;
        }
        Ok(true)
    }

    /// libbpf's own pointer to a type, which no Rust reference has made read-only.
    ///
    /// It may be written through straight after something was added to the BTF: that moves the
    /// types to libbpf's heap, and discards the bytes that `to_bytes` would otherwise reuse.
    fn type_mut(&mut self, id: TypeId) -> *mut k::btf_type {
        // SAFETY: the BTF is live, and libbpf checks the id.
        unsafe { k::btf__type_by_id(self.raw(), id.into()) }.cast_mut()
    }

    pub fn add_string(&mut self, text: &str) -> Result<u32> {
        let text = CString::new(text)?;
        // SAFETY: the BTF is live and ours to change; the text is a C string.
        Ok(check("btf__add_str", unsafe {
            k::btf__add_str(self.raw(), text.as_ptr())
        })? as u32)
    }

    pub fn rename(&mut self, kind: BtfKind, from: &str, to: &str) -> Result<()> {
        let name = self.add_string(to)?;
        while let Some(id) = self.find(kind, from) {
            // SAFETY: the id was just found, and adding a string made the types writable.
            unsafe { (*self.type_mut(id)).name_off = name };
        }
        Ok(())
    }

    /// Adds `static int name(void)`. The verifier doesn't hold a static function to its type.
    pub fn add_static_function(&mut self, name: &str) -> Result<u32> {
        let (btf, name) = (self.raw(), CString::new(name)?);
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
        let (btf, name, context) = (self.raw(), CString::new(name)?, CString::new(context)?);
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
            k::btf__load_into_kernel(self.raw())
        })
        .map(drop)
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the BTF is live.
        let fd = unsafe { k::btf__fd(self.raw()) };
        // SAFETY: the BTF keeps its descriptor open until it is freed.
        (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })
    }
}

/// The name of a type or a member, which is empty for an anonymous one.
pub fn text(name: Option<&OsStr>) -> String {
    name.unwrap_or_default().to_string_lossy().into_owned()
}

fn position(structure: &Struct, member: &str) -> Option<usize> {
    let name = Some(OsStr::new(member));
    structure.iter().position(|found| found.name == name)
}
