//! `Trace`: a builder that knows Python's names for buffers, and the line of each operation.

use oxccl_plan::compile::{Area, Builder, Error, Hints, Options, Replication, Span};
use oxccl_plan::xml::{self, Heading};
use oxccl_plan::{Collective, Placement, Shape};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::{Place, Site, natural, program_error, refuse};
use crate::reference::Ref;

/// The longest sum that is turned into Python objects.
const MAX_TERMS: usize = 1 << 20;

#[pyclass(module = "oxccl._native")]
pub struct Trace {
    pub builder: Builder,
    sites: Vec<Option<Site>>,
    /// `Buffer.input` and `Buffer.output`.
    buffers: [Py<PyAny>; 2],
    /// The number of each scratch area, by the program's key for it.
    #[pyo3(get)]
    scratch: Py<PyDict>,
    /// The collective's own `get_buffer_index`, if it has one.
    resolver: Option<Py<PyAny>>,
    /// Gives the `Chunk` that an input starts with.
    pub initial: Py<PyAny>,
}

#[pymethods]
impl Trace {
    #[new]
    fn new(
        py: Python<'_>,
        shape: (String, i64, i64, i64),
        in_place: bool,
        links: &[u8],
        buffers: [Py<PyAny>; 2],
        resolver: Option<Py<PyAny>>,
        initial: Py<PyAny>,
    ) -> PyResult<Self> {
        let shape = Shape {
            collective: shape.0.parse().map_err(|cause| refuse(py, cause))?,
            ranks: natural(py, "the number of ranks", shape.1)?,
            chunks_per_segment: natural(py, "chunk_factor", shape.2)?,
            root: natural(py, "the root", shape.3)?,
        };
        let placement = if in_place { Placement::InPlace } else { Placement::OutOfPlace };
        let mut builder = Builder::new(shape, placement).map_err(|cause| refuse(py, cause))?;
        if links.len() != (shape.ranks as usize).pow(2) {
            return Err(refuse(py, "the topology's links are not a square matrix"));
        }
        builder.restrict_links(|from, to| links[(to * shape.ranks + from) as usize] != 0);
        let scratch = PyDict::new(py).unbind();
        Ok(Self { builder, sites: Vec::new(), buffers, scratch, resolver, initial })
    }

    fn withhold(&mut self, py: Python<'_>, rank: u32, index: u32) -> PyResult<()> {
        self.builder.withhold(Span::input(rank, index)).map_err(|cause| refuse(py, cause))
    }

    fn chunk(
        this: &Bound<'_, Self>,
        rank: i64,
        buffer: &Bound<'_, PyAny>,
        index: i64,
        size: i64,
    ) -> PyResult<Option<Ref>> {
        let py = this.py();
        let (rank, count) = (natural(py, "the rank", rank)?, natural(py, "the size", size)?);
        let (buffer, span) = Self::resolve(this, rank, buffer, natural(py, "the index", index)?)?;
        let (trace, span) = (this.borrow(), span.with_count(count));
        let filled = trace.builder.terms(span).map_err(|cause| refuse(py, cause))?.next().is_some();
        Ok(filled.then(|| Ref::new(this, buffer, span)))
    }

    fn size(&mut self, rank: u32, buffer: &Bound<'_, PyAny>) -> PyResult<u32> {
        let area = self.area(buffer)?;
        Ok(self.builder.size(rank, area))
    }

    fn terms(
        &mut self,
        rank: u32,
        buffer: &Bound<'_, PyAny>,
        index: u32,
    ) -> PyResult<Vec<(u32, u32)>> {
        let (py, span) = (buffer.py(), Span::new(rank, self.area(buffer)?, index));
        let terms = self.builder.terms(span).map_err(|cause| refuse(py, cause))?;
        let terms: Vec<_> = terms.take(MAX_TERMS + 1).map(|term| (term.rank, term.index)).collect();
        if terms.len() > MAX_TERMS {
            let name = self.builder.name(span);
            return Err(refuse(py, format!("{name} sums more than {MAX_TERMS} chunks")));
        }
        Ok(terms)
    }

    fn name(&mut self, rank: u32, buffer: &Bound<'_, PyAny>, index: u32) -> PyResult<String> {
        let area = self.area(buffer)?;
        Ok(self.builder.name(Span::new(rank, area, index)))
    }

    fn last_write(
        &mut self,
        rank: u32,
        buffer: &Bound<'_, PyAny>,
        index: u32,
    ) -> PyResult<Option<Place>> {
        let span = Span::new(rank, self.area(buffer)?, index);
        Ok(self.place(buffer.py(), self.builder.last_write(span)))
    }

    fn mismatches(&self, py: Python<'_>, limit: usize) -> Vec<PyErr> {
        self.builder.mismatches().take(limit).map(|error| self.blame(py, error)).collect()
    }

    fn works_in_place(&self) -> bool {
        self.builder.in_place().is_some()
    }

    #[pyo3(signature = (
        *, name, protocol, dialect, instances, in_place, interleaved, manual_blocks, fuse, hoist_waits
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by name")]
    fn xml(
        &self,
        py: Python<'_>,
        name: &str,
        protocol: &str,
        dialect: &str,
        instances: i64,
        in_place: bool,
        interleaved: bool,
        manual_blocks: bool,
        fuse: bool,
        hoist_waits: bool,
    ) -> PyResult<String> {
        let heading = Heading {
            protocol: protocol.parse().map_err(|cause| refuse(py, cause))?,
            dialect: dialect.parse().map_err(|cause: String| refuse(py, cause))?,
            ..Heading::new(name)
        };
        let instances = natural(py, "instances", instances)?;
        let replication = if interleaved { Replication::Interleaved } else { Replication::Batched };
        let options = Options { instances, replication, manual_blocks, fuse, hoist_waits };
        let moves = in_place && self.builder.placement() != Placement::InPlace;
        let moved = moves.then(|| self.builder.in_place()).flatten();
        let builder = moved.as_ref().unwrap_or(&self.builder);
        let verified = py.detach(|| builder.compile(&options)).map_err(|e| self.blame(py, e))?;
        py.detach(|| xml::write(&verified, &heading)).map_err(|cause| refuse(py, cause))
    }
}

impl Trace {
    /// The one name that MSCCLang has for a chunk of `rank` which, in place, has two.
    pub fn resolve<'py>(
        this: &Bound<'py, Self>,
        rank: u32,
        buffer: &Bound<'py, PyAny>,
        index: u32,
    ) -> PyResult<(Bound<'py, PyAny>, Span)> {
        let py = this.py();
        let resolver = this.borrow().resolver.as_ref().map(|resolver| resolver.bind(py).clone());
        if let Some(resolver) = resolver {
            let (buffer, index): (Bound<'py, PyAny>, i64) =
                resolver.call1((rank, buffer, index))?.extract()?;
            let area = this.borrow_mut().area(&buffer)?;
            return Ok((buffer, Span::new(rank, area, natural(py, "the index", index)?)));
        }
        let mut trace = this.borrow_mut();
        let span = Span::new(rank, trace.area(buffer)?, index);
        let Shape { collective, chunks_per_segment, .. } = trace.builder.shape();
        let (side, area, segment) = match (collective, span.area) {
            _ if trace.builder.placement() != Placement::InPlace => {
                return Ok((buffer.clone(), span));
            }
            (Collective::AllReduce, Area::Output) => (0, Area::Input, 0),
            (Collective::ReduceScatter, Area::Output) => (0, Area::Input, rank),
            (Collective::AllGather, Area::Input) => (1, Area::Output, rank),
            _ => return Ok((buffer.clone(), span)),
        };
        let index = segment.saturating_mul(chunks_per_segment).saturating_add(index);
        Ok((trace.buffers[side].bind(py).clone(), Span::new(rank, area, index)))
    }

    pub fn area(&mut self, buffer: &Bound<'_, PyAny>) -> PyResult<Area> {
        if let Some(side) = self.buffers.iter().position(|known| buffer.is(known)) {
            return Ok([Area::Input, Area::Output][side]);
        }
        let scratch = self.scratch.bind(buffer.py());
        if let Some(number) = scratch.get_item(buffer)? {
            return Ok(Area::Scratch(number.extract()?));
        }
        let area = self.builder.scratch(buffer.str()?.to_string_lossy());
        if let Area::Scratch(number) = area {
            scratch.set_item(buffer, number)?;
        }
        Ok(area)
    }

    pub fn apply(
        &mut self,
        py: Python<'_>,
        from: Span,
        to: Span,
        reduces: bool,
        hints: Hints,
    ) -> PyResult<()> {
        let operation = if reduces { Builder::reduce } else { Builder::copy };
        operation(&mut self.builder, from, to, hints).map_err(|cause| refuse(py, cause))?;
        self.sites.push(Site::of_caller(py));
        Ok(())
    }

    fn place(&self, py: Python<'_>, operation: Option<usize>) -> Option<Place> {
        self.sites[operation?].as_ref()?.place(py)
    }

    fn blame(&self, py: Python<'_>, Error { message, operation, conflict }: Error) -> PyErr {
        program_error(py, message, self.place(py, operation), self.place(py, conflict))
    }
}
