//! Writes Rust structs from an object's BTF, with assertions that they are laid out as in C.

use std::fmt::Write;
use std::path::Path;

use heck::ToUpperCamelCase;
use libbpf_rs::btf::types::{Array, Int, MemberAttr, Struct};
use libbpf_rs::btf::{Btf, BtfType, HasSize};

use crate::Result;

pub fn generate(object: &Path, names: &[&str]) -> Result<String> {
    let btf = Btf::from_path(object)?;
    let mut source = String::new();
    for &name in names {
        // A map may have the same name as its value's struct, so only structs are looked at.
        let found = btf
            .type_by_kind::<Struct>()
            .find(|found| found.name() == Some(name.as_ref()));
        let found = found.ok_or(format!("{} has no struct {name}", object.display()))?;
        source += &rust_struct(&btf, name, &found)?;
    }
    Ok(source)
}

fn rust_struct(btf: &Btf, c_name: &str, found: &Struct) -> Result<String> {
    let name = c_name.to_upper_camel_case();
    let mut fields = String::new();
    let mut assertions = format!("    assert!(size_of::<{name}>() == {});\n", found.size());
    for member in found.iter() {
        let (Some(field), MemberAttr::Normal { offset: bits }) = (member.name, member.attr) else {
            return Err(format!("struct {c_name} has an unnamed member or a bitfield").into());
        };
        let field = field.display();
        writeln!(
            fields,
            "    pub {field}: {},",
            rust_type(btf, btf.type_by_id(member.ty))?
        )?;
        writeln!(
            assertions,
            "    assert!(offset_of!({name}, {field}) == {});",
            bits / 8
        )?;
    }
    Ok(format!(
        "/// `struct {c_name}`, whose C source explains the fields.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct {name} {{
{fields}}}

impl Default for {name} {{
    fn default() -> Self {{
        Self::zeroed()
    }}
}}

const _: () = {{
{assertions}}};

"
    ))
}

/// The shared structs hold only unsigned integers, arrays and one another.
fn rust_type(btf: &Btf, c_type: Option<BtfType>) -> Result<String> {
    let c_type = c_type
        .ok_or("the BTF refers to a type that it lacks")?
        .skip_mods_and_typedefs();
    if let Ok(int) = Int::try_from(c_type) {
        return Ok(format!("u{}", int.bits));
    }
    if let Ok(array) = Array::try_from(c_type) {
        let element = rust_type(btf, btf.type_by_id(array.ty()))?;
        return Ok(format!("[{element}; {}]", array.capacity()));
    }
    match (Struct::try_from(c_type), c_type.name()) {
        (Ok(_), Some(name)) => Ok(name.to_string_lossy().to_upper_camel_case()),
        _ => Err(format!("there is no Rust type for {c_type:?}").into()),
    }
}
