//! Where a communicator's buffers live.

use super::{DeviceBuffer, Element};
use crate::comm::DeviceChoice;
use crate::cuda::Device;

/// [`Host`] or [`Cuda`]. It decides which buffers a [`Communicator`](crate::Communicator) takes.
pub trait Memory: sealed::Chosen + Copy + Send + 'static {
    /// `[T]` or [`DeviceBuffer<T>`].
    type Buffer<T: Element>: sealed::Located + ?Sized;
}

/// Ordinary memory, whatever GPUs there are. Buffers are slices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Host;

/// The memory of the GPU with this ordinal, in its primary context. Buffers are [`DeviceBuffer`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cuda(pub usize);

impl Memory for Host {
    type Buffer<T: Element> = [T];
}

impl Memory for Cuda {
    type Buffer<T: Element> = DeviceBuffer<T>;
}

pub(super) mod sealed {
    use super::{Device, DeviceChoice};

    pub trait Chosen {
        fn choice(self) -> DeviceChoice;
    }

    #[derive(Clone, Copy)]
    pub struct Span {
        pub address: usize,
        pub elements: usize,
        pub device: Option<Device>,
    }

    /// A span is valid for as long as the buffer stays borrowed in the same way.
    pub trait Located {
        fn to_read(&self) -> Span;
        fn to_write(&mut self) -> Span;
    }
}

impl sealed::Chosen for Host {
    fn choice(self) -> DeviceChoice {
        DeviceChoice::Host
    }
}

impl sealed::Chosen for Cuda {
    fn choice(self) -> DeviceChoice {
        DeviceChoice::Gpu(self.0.try_into().unwrap_or(i32::MAX))
    }
}

impl<T: Element> sealed::Located for [T] {
    fn to_read(&self) -> sealed::Span {
        sealed::Span { address: self.as_ptr() as usize, elements: self.len(), device: None }
    }

    fn to_write(&mut self) -> sealed::Span {
        sealed::Span { address: self.as_mut_ptr() as usize, elements: self.len(), device: None }
    }
}
