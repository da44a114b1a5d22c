//! `Ref`: what a program copies and reduces. A large program calls it a million times.

use oxccl_plan::compile::{Area, Hints, Span};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::error::{natural, refuse};
use crate::trace::Trace;

/// Consecutive chunks of one rank, whatever they hold at the time.
#[pyclass(frozen, module = "oxccl.lang")]
pub struct Ref {
    trace: Py<Trace>,
    #[pyo3(get)]
    buffer: Py<PyAny>,
    span: Span,
}

#[pymethods]
impl Ref {
    #[getter]
    fn rank(&self) -> u32 {
        self.span.rank
    }

    #[getter]
    fn index(&self) -> u32 {
        self.span.index
    }

    #[getter]
    fn size(&self) -> u32 {
        self.span.count
    }

    /// Copies the chunks to rank `dst`, and returns the copy.
    #[pyo3(signature = (dst, buffer=None, index=-1, sendtb=-1, recvtb=-1, ch=-1))]
    #[expect(clippy::too_many_arguments, reason = "MSCCLang's signature")]
    fn copy(
        &self,
        py: Python<'_>,
        dst: i64,
        buffer: Option<&Bound<'_, PyAny>>,
        index: i64,
        sendtb: i64,
        recvtb: i64,
        ch: i64,
    ) -> PyResult<Self> {
        let target = self.target(py, dst, buffer, index)?;
        self.apply(py, &target, false, [sendtb, recvtb, ch])?;
        Ok(target)
    }

    /// The older name of `copy`.
    #[getter]
    fn send<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.getattr(pyo3::intern!(this.py(), "copy"))
    }

    /// `a.reduce(b)` adds `b` to `a` and returns `a`. The older `c.reduce(rank, buffer, index)` adds
    /// `c` to the chunks there and returns those.
    #[pyo3(signature = (*args, **kwargs))]
    fn reduce<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let is_older = match args.get_item(0) {
            Ok(first) => !first.is_instance_of::<Self>() && !first.is_none(),
            Err(_) => kwargs.map_or(Ok(false), |kwargs| kwargs.contains("dst"))?,
        };
        let method = match is_older {
            true => pyo3::intern!(this.py(), "_reduce_into"),
            false => pyo3::intern!(this.py(), "_reduce_from"),
        };
        this.call_method(method, args, kwargs)
    }

    #[pyo3(signature = (other_chunkref, sendtb=-1, recvtb=-1, ch=-1))]
    fn _reduce_from<'py>(
        this: Bound<'py, Self>,
        other_chunkref: Option<&Bound<'_, Self>>,
        sendtb: i64,
        recvtb: i64,
        ch: i64,
    ) -> PyResult<Bound<'py, Self>> {
        let py = this.py();
        let other = other_chunkref.ok_or_else(|| this.get().lacks(py, "reduce"))?;
        other.get().apply(py, this.get(), true, [sendtb, recvtb, ch])?;
        Ok(this)
    }

    #[pyo3(signature = (dst, buffer=None, index=-1, sendtb=-1, recvtb=-1, ch=-1))]
    #[expect(clippy::too_many_arguments, reason = "MSCCLang's signature")]
    fn _reduce_into(
        &self,
        py: Python<'_>,
        dst: i64,
        buffer: Option<&Bound<'_, PyAny>>,
        index: i64,
        sendtb: i64,
        recvtb: i64,
        ch: i64,
    ) -> PyResult<Self> {
        let target = self.target(py, dst, buffer, index)?;
        self.apply(py, &target, true, [sendtb, recvtb, ch])?;
        Ok(target)
    }

    /// Cuts it into `num` equal parts.
    fn split(&self, py: Python<'_>, num: i64) -> PyResult<Vec<Self>> {
        let parts = natural(py, "the number of parts", num)?;
        if !self.span.count.is_multiple_of(parts) {
            let name = self.name(py);
            return Err(refuse(py, format!("{name} does not split into {parts} equal parts")));
        }
        let count = self.span.count / parts;
        let part = |part| self.with(py, self.span.nth(part * count).with_count(count));
        Ok((0..parts).map(part).collect())
    }

    /// Both, and any chunks between them.
    #[pyo3(signature = (other))]
    fn group(&self, py: Python<'_>, other: Option<&Bound<'_, Self>>) -> PyResult<Self> {
        let other = other.ok_or_else(|| self.lacks(py, "group"))?.get();
        self.check_related(py, other)?;
        let (a, b) = (self.span, other.span);
        if (a.rank, a.area) != (b.rank, b.area) {
            let (a, b) = (self.name(py), other.name(py));
            return Err(refuse(py, format!("{a} and {b} are not in one buffer")));
        }
        let (index, end) = (a.index.min(b.index), (a.index + a.count).max(b.index + b.count));
        Ok(self.with(py, Span { index, count: end - index, ..a }))
    }

    #[pyo3(signature = (index=0))]
    fn get_origin_rank(&self, py: Python<'_>, index: u32) -> PyResult<Py<PyAny>> {
        self.held(py, index)?.getattr(py, pyo3::intern!(py, "origin_rank"))
    }

    #[pyo3(signature = (index=0))]
    fn get_origin_index(&self, py: Python<'_>, index: u32) -> PyResult<Py<PyAny>> {
        self.held(py, index)?.getattr(py, pyo3::intern!(py, "origin_index"))
    }

    #[pyo3(signature = (index=0))]
    fn get_dst_rank(&self, py: Python<'_>, index: u32) -> PyResult<Py<PyAny>> {
        self.held(py, index)?.getattr(py, pyo3::intern!(py, "dst_rank"))
    }

    #[pyo3(signature = (index=0))]
    fn get_dst_index(&self, py: Python<'_>, index: u32) -> PyResult<Py<PyAny>> {
        self.held(py, index)?.getattr(py, pyo3::intern!(py, "dst_index"))
    }

    /// Prints what a chunk holds, to standard error.
    #[pyo3(signature = (index=0))]
    fn print_chunk_info(&self, py: Python<'_>, index: u32) -> PyResult<()> {
        let text = self.trace.borrow(py).builder.describe(self.nth(index));
        let line = text.map_err(|cause| refuse(py, cause))? + "\n";
        py.import("sys")?.getattr("stderr")?.call_method1("write", (line,)).map(drop)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        format!("<{}>", self.name(py))
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.trace.is(&other.trace) && self.span == other.span
    }

    fn __hash__(&self) -> u64 {
        u64::from(self.span.rank) << 32 | u64::from(self.span.index)
    }
}

impl Ref {
    pub fn new(trace: &Bound<'_, Trace>, buffer: Bound<'_, PyAny>, span: Span) -> Self {
        Self { trace: trace.clone().unbind(), buffer: buffer.unbind(), span }
    }

    fn with(&self, py: Python<'_>, span: Span) -> Self {
        Self::new(self.trace.bind(py), self.buffer.bind(py).clone(), span)
    }

    fn nth(&self, offset: u32) -> Span {
        Span { index: self.span.index.saturating_add(offset), count: 1, ..self.span }
    }

    fn name(&self, py: Python<'_>) -> String {
        self.trace.borrow(py).builder.name(self.span)
    }

    /// With no index, it is the same place on `rank`, or the end of a scratch area that is named.
    fn target(
        &self,
        py: Python<'_>,
        rank: i64,
        buffer: Option<&Bound<'_, PyAny>>,
        index: i64,
    ) -> PyResult<Self> {
        let (trace, rank) = (self.trace.bind(py), natural(py, "the destination rank", rank)?);
        let index = match (buffer, index) {
            (None, -1) => self.span.index,
            (Some(buffer), -1) => {
                let mut trace = trace.borrow_mut();
                match trace.area(buffer)? {
                    area @ Area::Scratch(_) => trace.builder.size(rank, area),
                    _ => {
                        return Err(refuse(
                            py,
                            format!("a destination in {buffer} needs an index"),
                        ));
                    }
                }
            }
            _ => natural(py, "the destination index", index)?,
        };
        // Programs rely on it that MSCCLang resolves the destination for the sender's rank.
        let buffer = buffer.unwrap_or(self.buffer.bind(py));
        let (buffer, span) = Trace::resolve(trace, self.span.rank, buffer, index)?;
        Ok(Self::new(trace, buffer, Span { rank, count: self.span.count, ..span }))
    }

    fn apply(
        &self,
        py: Python<'_>,
        to: &Self,
        reduces: bool,
        [sendtb, recvtb, ch]: [i64; 3],
    ) -> PyResult<()> {
        self.check_related(py, to)?;
        let hint = |what, value| (value != -1).then(|| natural(py, what, value)).transpose();
        let hints = Hints {
            send_block: hint("sendtb", sendtb)?,
            receive_block: hint("recvtb", recvtb)?,
            channel: hint("ch", ch)?,
        };
        self.trace.borrow_mut(py).apply(py, self.span, to.span, reduces, hints)
    }

    fn check_related(&self, py: Python<'_>, other: &Self) -> PyResult<()> {
        match self.trace.is(&other.trace) {
            true => Ok(()),
            false => Err(refuse(py, "the chunks belong to different programs")),
        }
    }

    fn lacks(&self, py: Python<'_>, verb: &str) -> PyErr {
        let name = self.name(py);
        refuse(py, format!("cannot {verb} {name} with None, which chunk() gives for an empty slot"))
    }

    /// The `Chunk` at `offset`, which must not be a sum.
    fn held(&self, py: Python<'_>, offset: u32) -> PyResult<Py<PyAny>> {
        let (trace, span) = (self.trace.borrow(py), self.nth(offset));
        let mut terms = trace.builder.terms(span).map_err(|cause| refuse(py, cause))?;
        let (Some(origin), None) = (terms.next(), terms.next()) else {
            let holding = trace.builder.describe(span).map_err(|cause| refuse(py, cause))?;
            return Err(refuse(py, format!("{holding}, so it has no one origin or destination")));
        };
        trace.initial.call1(py, (origin.rank, origin.index))
    }
}
