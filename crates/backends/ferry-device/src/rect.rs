//! Rectangular copies, in up to three dimensions.

use ferry_model::HostAddr;

use crate::DeviceAddr;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Host(HostAddr),
    Device(DeviceAddr),
}

impl std::ops::Add<usize> for Place {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        match self {
            Self::Host(address) => Self::Host(address + bytes),
            Self::Device(address) => Self::Device(address + bytes),
        }
    }
}

/// Where one end of a rectangular copy lies. Pitches are in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Side {
    pub first: Place,
    pub row_pitch: usize,
    pub plane_pitch: usize,
}

impl Side {
    #[inline]
    pub fn row(&self, plane: usize, row: usize) -> Place {
        self.first + (plane * self.plane_pitch + row * self.row_pitch)
    }
}

/// A copy of `planes` times `rows` runs of `width` bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rect {
    pub to: Side,
    pub from: Side,
    pub width: usize,
    pub rows: usize,
    pub planes: usize,
}

impl Rect {
    pub fn bytes(&self) -> usize {
        self.width * self.rows * self.planes
    }

    /// The destination and the source of each run.
    pub fn runs(&self) -> impl Iterator<Item = (Place, Place)> {
        (0..self.planes)
            .flat_map(move |plane| (0..self.rows).map(move |row| (self.to.row(plane, row), self.from.row(plane, row))))
    }
}
