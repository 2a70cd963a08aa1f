//! Holds Rust's declarations of the CUDA driver to NVIDIA's own `cuda.h`, as static assertions for a C++ compiler.

use std::fmt::Write;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::nvidia::headers;
use crate::output;

/// `fits<Pattern, Type>`. Constness is ignored, and `void *` takes any pointer.
const PRELUDE: &str = "
#include <cuda.h>
#include <stddef.h>
#include <string_view>
#include <tuple>
template <class> struct Pointer;
template <class...> struct OneOf;
struct AnyPointer;
struct AnyEnum;
template <class P, class T> constexpr bool fits = std::is_same_v<P, T>;
template <class P, class T> constexpr bool fits<Pointer<P>, T *> = std::is_void_v<T> || fits<P, std::remove_cv_t<T>>;
template <class... P, class T> constexpr bool fits<OneOf<P...>, T> = (fits<P, T> || ...);
template <class T> constexpr bool fits<AnyPointer, T *> = true;
template <class T> constexpr bool fits<AnyEnum, T> = std::is_enum_v<T>;
template <class... T> std::tuple<T...> parameters(CUresult (*)(T...));
#define SPELLED(name) #name
#define EXPANDED(name) SPELLED(name)
#define PARAMETERS(function) decltype(parameters(function))
#define PARAMETER(function, index) std::tuple_element_t<index, PARAMETERS(function)>
";

/// Each Rust type with the C++ types that it may stand for.
pub type Types = &'static [(&'static str, &'static str)];

#[derive(Default)]
pub struct Claims(String);

impl Claims {
    fn claim(&mut self, condition: String) {
        writeln!(self.0, "static_assert({condition});").expect("a string has room");
    }

    pub fn equal(&mut self, expression: &str, value: impl std::fmt::Display) {
        self.claim(format!("({expression}) == {value}"));
    }

    /// The function's first parameters have these Rust types and sizes.
    pub fn starts_with(&mut self, function: &str, parameters: &[(&str, usize)], types: Types) {
        for (index, (name, size)) in parameters.iter().enumerate() {
            self.claim(format!("fits<{}, PARAMETER({function}, {index})>", pattern(name, types)));
            self.equal(&format!("sizeof(PARAMETER({function}, {index}))"), size);
        }
    }

    /// It has no others, and CUDA 12 does not put a newer function in its place.
    pub fn function(&mut self, function: &str, parameters: &[(&str, usize)], types: Types) {
        self.starts_with(function, parameters, types);
        self.equal(&format!("std::tuple_size_v<PARAMETERS({function})>"), parameters.len());
        self.claim(format!("CUDA_VERSION >= 13000 || std::string_view(EXPANDED({function})) == \"{function}\""));
    }

    /// The structure's size, and its fields' offsets.
    pub fn layout(&mut self, structure: &str, size: usize, fields: &[(&str, usize)]) {
        self.equal(&format!("sizeof({structure})"), size);
        fields.iter().for_each(|(field, offset)| self.equal(&format!("offsetof({structure}, {field})"), offset));
    }

    /// Each constant or variant of `source` whose line comes after a `#[doc(alias = "NAME_IN_THE_HEADER")]`.
    pub fn constants(&mut self, source: &str) {
        for aliased in source.split("#[doc(alias = \"").skip(1) {
            let (name, rest) = aliased.split_once("\")]").expect("the attribute ends");
            let value = rest.split_once(" = ").and_then(|(_, value)| value.split([',', ';']).next());
            self.equal(name, value.expect("the constant has a value"));
        }
    }

    pub fn check(self) -> Result<()> {
        ensure!(!self.0.is_empty(), "nothing is claimed");
        let source = tempfile::Builder::new().suffix(".cpp").tempfile()?;
        std::fs::write(&source, [PRELUDE, &self.0].concat())?;
        headers()?.iter().try_for_each(|folder| {
            let mut compiler = Command::new("c++");
            compiler.args(["-std=c++17", "-fsyntax-only", "-w", "-I"]).arg(folder).arg(source.path());
            output(&mut compiler).map(drop).with_context(|| format!("{}/cuda.h differs", folder.display()))
        })
    }
}

fn pattern(name: &str, types: Types) -> String {
    let out = || name.strip_prefix("Out<'_, ")?.strip_suffix('>');
    match ["*mut ", "*const ", "&"].iter().find_map(|prefix| name.strip_prefix(prefix)).or_else(out) {
        Some(target) => format!("Pointer<{}>", pattern(target, types)),
        None => {
            let found = types.iter().find(|(known, _)| *known == name);
            format!("OneOf<{}>", found.unwrap_or_else(|| panic!("say what {name} stands for in cuda.h")).1)
        }
    }
}
