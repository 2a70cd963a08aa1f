//! All that goes into one module.

use std::collections::HashSet;
use std::fmt;

use ferry_model::ImageFormat;

use crate::construct::Variable;
use crate::error::{Marked, refuse};
use crate::{Construct, Error, Type};

/// The calls and structures to emit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Abi {
    /// Those of Classic Flang: `__tgt_target` and its kin, 32-byte entries, and an underscore after each kernel's
    /// name. Kernels take their arguments and nothing else. No names or source positions are sent.
    Classic,
    /// Those of clang 22: `__tgt_target_kernel` in version 3, 56-byte entries and `ATTACH` items. Kernels take a
    /// pointer to their launch environment before their arguments.
    #[default]
    Current,
}

/// The constructs, globals and device images that become one LLVM module.
#[derive(Debug, Clone, Default)]
pub struct Program {
    pub(crate) images: Vec<Image>,
    pub(crate) globals: Vec<Marked<Variable>>,
    pub(crate) constructs: Vec<Construct>,
}

#[derive(Clone)]
pub(crate) struct Image {
    pub bytes: Vec<u8>,
    pub format: ImageFormat,
    /// `None` if the format does not tell.
    pub functions: Option<HashSet<String>>,
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes of {}", self.bytes.len(), self.format)
    }
}

impl Program {
    /// An empty program.
    pub fn new() -> Self {
        Self::default()
    }

    /// Embeds a device image. Each image holds all the kernels, for one kind of device.
    ///
    /// # Errors
    /// Unless it is ELF, PTX or LLVM bitcode.
    pub fn image(&mut self, bytes: impl Into<Vec<u8>>) -> Result<&mut Self, Error> {
        let bytes = bytes.into();
        let Some(image) = ferry_abi::container::image(&bytes).ok().filter(|it| it.format != ImageFormat::Unknown)
        else {
            refuse!("this is no device image; those are shared objects, cubins, PTX or LLVM bitcode")
        };
        let (format, functions) = (image.format, image.functions().map(HashSet::from_iter));
        self.images.push(Image { bytes, format, functions });
        Ok(self)
    }

    /// Adds a `declare target` variable, which the host and each image define under the symbol `name`.
    ///
    /// It is mapped for as long as the program runs, and any construct may name it.
    pub fn global(&mut self, name: impl Into<String>, ty: impl Into<Type>) -> &mut Self {
        self.globals.push(Marked::nowhere(Variable { name: name.into(), ty: ty.into() }));
        self
    }

    /// Adds a construct.
    pub fn construct(&mut self, construct: Construct) -> &mut Self {
        self.constructs.push(construct);
        self
    }
}
