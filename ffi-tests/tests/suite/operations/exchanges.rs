//! Exchanges of random shapes, against references that go element by element.

use super::*;
use crate::gpu::graphs::{GLOBAL, Graph};
use crate::properties::seeded;

/// Rows down and columns to the right, clockwise from the top.
const STEPS: [[isize; 2]; 8] =
    [[-1, 0], [-1, 1], [0, 1], [1, 1], [1, 0], [1, -1], [0, -1], [-1, -1]];

/// A call with what it must leave in its buffers.
struct Trial<'a> {
    issue: Box<dyn Fn() -> Code + 'a>,
    buffers: Vec<(Tensor, Vec<u8>)>,
    description: String,
}

impl Trial<'_> {
    fn issue(&self) {
        assert_success((self.issue)(), &self.description);
    }

    fn check(&self) {
        self.buffers
            .iter()
            .for_each(|(tensor, expected)| tensor.check(expected, &self.description));
    }
}

fn random_type(rng: &mut Rng) -> Type {
    [Type::U8, Type::F16, Type::F32, Type::I64][rng.usize(..4)]
}

/// One image, cut into a tile for each rank.
#[derive(Clone, Debug)]
struct Tiling {
    planes: [usize; 2],
    /// The heights of the grid's rows, and the widths of its columns.
    sizes: [Vec<usize>; 2],
    /// Whether each axis closes into a ring.
    wraps: [bool; 2],
    /// That every rank attaches.
    widths: [usize; 4],
}

impl Tiling {
    fn random(rng: &mut Rng, ranks: usize, longest: usize) -> Self {
        let rows = rng
            .choice((1..=ranks).filter(|rows| ranks.is_multiple_of(*rows)).collect::<Vec<_>>())
            .unwrap();
        let sizes = [rows, ranks / rows]
            .map(|count| (0..count).map(|_| rng.usize(1..=longest)).collect::<Vec<_>>());
        let widths = [0, 0, 1, 1].map(|axis| rng.usize(..=*sizes[axis].iter().min().unwrap()));
        Self {
            planes: [rng.usize(1..=2), rng.usize(1..=3)],
            sizes,
            wraps: [rng.bool(), rng.bool()],
            widths,
        }
    }

    fn extent(&self, axis: usize) -> usize {
        self.sizes[axis].iter().sum()
    }

    fn place(&self, rank: usize) -> [usize; 2] {
        [rank / self.sizes[1].len(), rank % self.sizes[1].len()]
    }

    /// `index` among `count` on an axis, if it is on the image.
    fn wrap(&self, axis: usize, index: isize, count: usize) -> Option<usize> {
        let is_there = self.wraps[axis] || (0..count as isize).contains(&index);
        is_there.then(|| index.rem_euclid(count as isize) as usize)
    }

    fn halo(&self, rank: usize) -> Halo {
        let place = self.place(rank);
        let ranks = STEPS.map(|step| {
            let [row, column] = [0, 1].map(|axis| {
                self.wrap(axis, place[axis] as isize + step[axis], self.sizes[axis].len())
            });
            row.zip(column)
                .map_or(-1, |(row, column)| (row * self.sizes[1].len() + column) as c_int)
        });
        let ([batch, channels], [top, bottom, left, right]) = (self.planes, self.widths);
        let shape = [batch, channels, self.sizes[0][place[0]], self.sizes[1][place[1]]];
        Halo {
            send_widths: [bottom, top, right, left],
            ..Halo::symmetric(shape, ranks, self.widths)
        }
    }

    /// A rank's tile with borders of `widths`, which are zeros beyond the image.
    fn cut(&self, image: &[u8], element: usize, rank: usize, widths: [usize; 4]) -> Vec<u8> {
        let [rows, columns] = [0, 1].map(|axis| {
            let (sizes, place) = (&self.sizes[axis], self.place(rank)[axis]);
            let start = sizes[..place].iter().sum::<usize>() as isize;
            let range = start - widths[2 * axis] as isize
                ..start + (sizes[place] + widths[2 * axis + 1]) as isize;
            range.map(|index| self.wrap(axis, index, self.extent(axis))).collect::<Vec<_>>()
        });
        let mut tile = Vec::new();
        for plane in image.chunks(self.extent(0) * self.extent(1) * element) {
            for (row, column) in
                rows.iter().flat_map(|row| columns.iter().map(move |column| (*row, *column)))
            {
                tile.extend(match row.zip(column) {
                    Some((row, column)) => {
                        &plane[(row * self.extent(1) + column) * element..][..element]
                    }
                    None => &[0; 8][..element],
                });
            }
        }
        tile
    }
}

/// An input that must stay as it is, and an output.
fn pair(
    rank: &Rank,
    rng: &mut Rng,
    element: usize,
    input: Vec<u8>,
    output: Vec<u8>,
) -> Vec<(Tensor, Vec<u8>)> {
    vec![
        (Tensor::new(rank, element * rng.usize(..5), &input), input),
        (Tensor::blank(rank, element * rng.usize(..5), output.len()), output),
    ]
}

fn random_halo<'a>(rank: &'a Rank, rng: &mut Rng) -> Trial<'a> {
    let longest = [3, 9, 40][rng.usize(..3)];
    let (tiling, data_type) = (Tiling::random(rng, rank.ranks, longest), random_type(rng));
    let (element, halo) = (data_type.bytes(), tiling.halo(rank.index));
    let image = random_bytes(
        rng,
        tiling.planes[0] * tiling.planes[1] * tiling.extent(0) * tiling.extent(1) * element,
    );
    let [input, output] =
        [[0; 4], tiling.widths].map(|widths| tiling.cut(&image, element, rank.index, widths));
    let buffers = pair(rank, rng, element, input, output);
    let (input, output) = (buffers[0].0.address(), buffers[1].0.address());
    let issue = Box::new(move || halo.call(rank, input, output, data_type));
    Trial { issue, buffers, description: format!("{data_type:?} {tiling:?}") }
}

fn random_all_to_all<'a>(rank: &'a Rank, rng: &mut Rng) -> Trial<'a> {
    let (dimensions, data_type, ranks) = (rng.usize(1..=4), random_type(rng), rank.ranks);
    let longest = [3, [3000, 60, 15, 8][dimensions - 1]][rng.usize(..2)];
    let least = usize::from(rng.usize(..10) != 0);
    let part: Vec<_> = (0..dimensions).map(|_| rng.usize(least..=longest)).collect();
    let (split, concatenate, element) =
        (rng.usize(..dimensions), rng.usize(..dimensions), data_type.bytes());
    let grown = |dimension: usize| {
        let mut shape = part.clone();
        shape[dimension] *= ranks;
        shape
    };
    let (shape, output_shape) = (grown(split), grown(concatenate));
    let elements: usize = shape.iter().product();
    let inputs: Vec<_> = (0..ranks).map(|_| random_bytes(rng, elements * element)).collect();
    let mut output = Vec::new();
    for mut flat in 0..elements {
        let mut index = vec![0; dimensions];
        for (place, size) in index.iter_mut().zip(&output_shape).rev() {
            (*place, flat) = (flat % size, flat / size);
        }
        let sender = index[concatenate] / part[concatenate];
        index[concatenate] %= part[concatenate];
        index[split] += rank.index * part[split];
        let source = index.iter().zip(&shape).fold(0, |flat, (place, size)| flat * size + place);
        output.extend(&inputs[sender][source * element..][..element]);
    }
    let buffers = pair(rank, rng, element, inputs[rank.index].clone(), output);
    let addresses = [buffers[0].0.address(), buffers[1].0.address()];
    let named = [split, concatenate]
        .map(|dimension| dimension as c_int - rng.i32(0..2) * dimensions as c_int);
    let description = format!("{data_type:?} {shape:?} along {named:?}");
    Trial {
        issue: Box::new(move || by_dimension(rank, addresses, &shape, named, data_type)),
        buffers,
        description,
    }
}

fn random_neighbours<'a>(rank: &'a Rank, rng: &mut Rng) -> Trial<'a> {
    let (data_type, mut sides, mut buffers) =
        (random_type(rng), [Vec::new(), Vec::new()], Vec::new());
    for _ in 0..rng.usize(..3 * rank.ranks) {
        let (from, to, most) =
            (rng.usize(..rank.ranks), rng.usize(..rank.ranks), [2, 5000][rng.usize(..2)]);
        let (count, offset) = (rng.usize(..most), data_type.bytes() * rng.usize(..5));
        let contents = random_bytes(rng, count * data_type.bytes());
        for (side, own, peer) in [(0, from, to), (1, to, from)] {
            if own == rank.index {
                let tensor = match side {
                    0 => Tensor::new(rank, offset, &contents),
                    _ => Tensor::blank(rank, offset, contents.len()),
                };
                sides[side].push((peer as c_int, tensor.address(), count));
                buffers.push((tensor, contents.clone()));
            }
        }
    }
    let description = format!("{data_type:?} {sides:?}");
    Trial {
        issue: Box::new(move || neighbour_exchange(rank, [&sides[0], &sides[1]], data_type)),
        buffers,
        description,
    }
}

fn one_of_each<'a>(rank: &'a Rank, rng: &mut Rng) -> [Trial<'a>; 3] {
    [random_halo, random_all_to_all, random_neighbours].map(|make| make(rank, rng))
}

fn random_exchanges(job: Job, rounds: usize) {
    job.run(|rank| {
        let mut rng = seeded(60 << 8 | rank.ranks);
        for _ in 0..rounds {
            for trial in one_of_each(rank, &mut rng) {
                trial.issue();
                trial.check();
            }
        }
        // More local copies than one launch of them holds.
        let trials: Vec<_> = (0..12).flat_map(|_| one_of_each(rank, &mut rng)).collect();
        group(|| trials.iter().for_each(Trial::issue));
        trials.iter().for_each(Trial::check);
    });
}

/// A 3x3 convolution of each plane, without padding.
fn convolve(planes: &[i32], height: usize, width: usize) -> Vec<i32> {
    let mut result = Vec::new();
    for plane in planes.chunks(height * width) {
        for corner in (0..height - 2).flat_map(|row| row * width..row * width + width - 2) {
            result.push(
                (0..9)
                    .map(|tap| (tap as i32 + 1) * plane[corner + tap / 3 * width + tap % 3])
                    .sum(),
            );
        }
    }
    result
}

on_both_executors! {
    fn random_shapes(executor) {
        // With small buffers, messages begin and end within rows.
        for (ranks, buffer) in [(1, ""), (2, "8192"), (3, ""), (4, "12345"), (6, "8192")] {
            random_exchanges(Job::new(executor, ranks).env("NCCL_BUFFSIZE", buffer), executor.choose(60, 12));
        }
    }

    fn random_shapes_across_hosts(executor) {
        let job = Job::new(executor, 4).hosts_by_rank(&[0, 1, 1, 0]).env("NCCL_BUFFSIZE", "8192");
        random_exchanges(job.env("NCCL_SOCKET_IFNAME", "lo"), executor.choose(40, 8));
    }

    fn a_convolution_split_over_sixteen_ranks_equals_the_unsplit_one(executor) {
        Job::new(executor, 16).env("NCCL_BUFFSIZE", "8192").run(|rank| {
            let sizes = [vec![4, 3, 5, 4], vec![5, 6, 4, 5]];
            let tiling = Tiling { planes: [2, 3], sizes, wraps: [false; 2], widths: [1; 4] };
            let (height, width, mut rng) = (tiling.extent(0), tiling.extent(1), seeded(61));
            let image: Vec<_> = (0..6 * height * width).map(|_| rng.i32(-99..100)).collect();
            let mut padded = vec![0; 6 * (height + 2) * (width + 2)];
            for (number, row) in image.chunks(width).enumerate() {
                let padded_row = number / height * (height + 2) + number % height + 1;
                padded[padded_row * (width + 2) + 1..][..width].copy_from_slice(row);
            }
            let unsplit = bytes_of(&convolve(&padded, height + 2, width + 2));

            let halo @ Halo { shape: [_, _, height, width], .. } = tiling.halo(rank.index);
            let input = Tensor::new(rank, 0, &tiling.cut(&bytes_of(&image), 4, rank.index, [0; 4]));
            let output = Tensor::blank(rank, 0, 4 * 6 * (height + 2) * (width + 2));
            assert_success(halo.call(rank, input.address(), output.address(), Type::I32), halo);
            let split = bytes_of(&convolve(&output.values(), height + 2, width + 2));
            assert_eq!(split, tiling.cut(&unsplit, 4, rank.index, [0; 4]));
        });
    }
}

#[test]
fn exchanges_and_barriers_are_captured_in_graphs() {
    Job::new(Executor::Cuda, 4).env("NCCL_BUFFSIZE", "8192").run(|rank| {
        let (mut rng, stream) = (seeded(62), rank.device.stream);
        let trials: Vec<_> = (0..4).flat_map(|_| one_of_each(rank, &mut rng)).collect();
        let graph = Graph::capture(stream, GLOBAL, || {
            trials.iter().for_each(Trial::issue);
            ok!(oxcclBarrier(rank.comm, stream));
        });
        assert!(
            trials
                .iter()
                .flat_map(|trial| &trial.buffers)
                .any(|(own, result)| own.read() != *result)
        );
        for _ in 0..2 {
            graph.replay(stream);
            trials.iter().for_each(Trial::check);
        }
    });
}
