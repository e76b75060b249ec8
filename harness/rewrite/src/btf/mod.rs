//! Reads BTF, through libbpf-rs where that has the means and otherwise through libbpf.

mod edit;
mod special;

pub use special::SpecialField;

use std::ffi::{CStr, CString, OsStr};
use std::io::Write;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Context, Result};
use libbpf_rs::AsRawLibbpf;
use libbpf_rs::btf::types::{
    Array, DataSec, DeclTag, Enum, Func, FuncProto, Linkage, MemberAttr, Struct,
};
use libbpf_rs::btf::{BtfKind, BtfType, TypeId};
use libbpf_sys as k;

use hookbench_base::error::check_errno;
use hookbench_base::files::memory_file;

pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
/// Bounds every walk, since damaged BTF can have cycles. Real types nest far less deeply.
pub const MAX_TYPE_DEPTH: usize = 32;

/// Every edit takes `&mut self`, so none can move a type that is still borrowed.
pub struct Btf(libbpf_rs::Btf<'static>);

impl Btf {
    pub fn empty() -> Result<Self> {
        // SAFETY: libbpf returns null or a BTF that we own.
        unsafe { Self::take(k::btf__new_empty()) }.context("btf__new_empty")
    }

    /// # Safety
    /// `btf` is null or points to a live libbpf BTF, which this frees.
    unsafe fn take(btf: *mut k::btf) -> Result<Self> {
        // SAFETY: the caller vouches for `btf`.
        let bytes = unsafe { Self::bytes_at(btf) }.ok_or_else(std::io::Error::last_os_error);
        // SAFETY: that was its last use.
        unsafe { k::btf__free(btf) };
        Self::parse(&bytes?)
    }

    /// `None` if the file has no BTF, or if it is damaged.
    pub(crate) fn of_file(file: &object::File) -> Option<Self> {
        Self::parse(crate::elf::section_data(file, ".BTF")?).ok()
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
        // SAFETY: libbpf returns null or a BTF that we own.
        unsafe { Self::take(k::btf__load_from_kernel_by_id(id)) }.context("BPF_BTF_GET_FD_BY_ID")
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

    fn find_as<'b, T: TryFrom<BtfType<'b>>>(&'b self, kind: BtfKind, name: &str) -> Option<T> {
        self.get(self.find(kind, name)?)?.try_into().ok()
    }

    /// Looks up a type by name, and follows it to its [`underlying`](Self::underlying) type.
    fn resolve<'b, T: TryFrom<BtfType<'b>>>(&'b self, kind: BtfKind, name: &str) -> Option<T> {
        self.underlying(self.find(kind, name)?)?.try_into().ok()
    }

    pub fn name_of(&self, id: TypeId) -> String {
        text(self.get(id).and_then(|found| found.name()))
    }

    /// Empty if there is no enum of that name.
    pub fn enum_values(&self, name: &str) -> Vec<(String, i64)> {
        let found = self.find_as(BtfKind::Enum, name);
        let members = found.iter().flat_map(Enum::iter);
        members.map(|of| (text(of.name), of.value)).collect()
    }

    /// The name and byte range of each variable. Only a loader fills in the ranges.
    pub fn variables_in(&self, section: &str) -> Vec<(String, Range<usize>)> {
        let found = self.find_as(BtfKind::DataSec, section);
        let variables = found.iter().flat_map(DataSec::iter).map(|variable| {
            let start = variable.offset as usize;
            (self.name_of(variable.ty), start..start + variable.size)
        });
        variables.collect()
    }

    pub fn string(&self, offset: u32) -> String {
        // SAFETY: libbpf checks the offset.
        let text = unsafe { k::btf__name_by_offset(self.raw(), offset) };
        // SAFETY: a string that libbpf returns ends inside the BTF.
        let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
        text.unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The struct or prototype that a type leads to through variables, pointers and qualifiers.
    pub(crate) fn underlying(&self, id: TypeId) -> Option<BtfType<'_>> {
        let ends = [BtfKind::Struct, BtfKind::Fwd, BtfKind::FuncProto];
        std::iter::successors(self.get(id), BtfType::next_type)
            .take(MAX_TYPE_DEPTH)
            .find(|found| ends.contains(&found.kind()))
    }

    /// The name of the struct that a function's first parameter points to.
    pub(crate) fn first_parameter(&self, function: &str) -> Option<String> {
        let parameter = self.resolve::<FuncProto>(BtfKind::Func, function)?.get(0)?;
        Some(text(self.underlying(parameter.ty)?.name()))
    }

    pub(crate) fn parameter_count(&self, function: &str) -> Option<usize> {
        Some(self.resolve::<FuncProto>(BtfKind::Func, function)?.len())
    }

    pub(crate) fn is_global_function(&self, id: u32) -> bool {
        let function = self
            .get(id.into())
            .and_then(|found| Func::try_from(found).ok());
        function.is_some_and(|function| function.linkage() == Linkage::Global)
    }

    pub(crate) fn is_volatile(&self, variable: &str) -> bool {
        let variable = self.find_as(BtfKind::Var, variable);
        let contained = |found: &BtfType<'_>| match Array::try_from(*found) {
            Ok(array) => self.get(array.ty()),
            Err(_) => self.get(found.next_type()?.type_id()),
        };
        let mut chain = std::iter::successors(variable, contained).take(MAX_TYPE_DEPTH);
        chain.any(|found| found.kind() == BtfKind::Volatile)
    }

    /// The byte offset of a member of the struct or struct variable `name`.
    pub fn member_offset(&self, kind: BtfKind, name: &str, member: &str) -> Option<u64> {
        let owner: Struct = self.resolve(kind, name)?;
        let (MemberAttr::Normal { offset } | MemberAttr::BitField { offset, .. }) =
            owner.get(position(&owner, member)?)?.attr;
        Some(u64::from(offset) / 8)
    }

    /// The text of each `btf_decl_tag`, and the name of what it is on.
    pub fn tags(&self) -> Vec<(String, String)> {
        let tags = self.0.type_by_kind::<DeclTag>();
        tags.filter_map(|tag| Some((text(tag.name()), text(tag.next_type()?.name()))))
            .collect()
    }

    /// Every field of a map definition is a pointer. This is the type that it points to.
    fn map_pointee(&self, map: &str, field: &str) -> Option<BtfType<'_>> {
        let definition: Struct = self.resolve(BtfKind::Var, map)?;
        let member = definition.get(position(&definition, field)?)?;
        self.get(member.ty)?.next_type()
    }

    /// Reads `__uint(field, number)`, which declares a pointer to an array of that length.
    pub(crate) fn map_field(&self, map: &str, field: &str) -> Option<u32> {
        let array = Array::try_from(self.map_pointee(map, field)?).ok()?;
        array.capacity().try_into().ok()
    }

    /// The size of the type in `__type(field, type)`.
    pub(crate) fn map_type_size(&self, map: &str, field: &str) -> Option<u32> {
        let id = self.map_pointee(map, field)?.type_id();
        // SAFETY: the BTF is live, and libbpf checks the id.
        u32::try_from(unsafe { k::btf__resolve_size(self.raw(), id.into()) }).ok()
    }

    pub fn load(&mut self) -> Result<()> {
        // SAFETY: the BTF is live.
        let result = unsafe { k::btf__load_into_kernel(self.raw()) };
        check_errno("BPF_BTF_LOAD", result).map(drop)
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
