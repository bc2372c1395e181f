//! A small painter of shapes with smooth edges.

/// Red, green and blue, from 0 to 1.
pub(super) type Colour = [f32; 3];
/// Rightwards and downwards, in heights of the canvas.
pub(super) type Point = [f32; 2];

pub(super) const WHITE: Colour = [1.0; 3];
pub(super) const BLACK: Colour = [0.0; 3];

/// The colour that lies `share` of the way from `from` to `to`.
pub(super) fn mix(from: Colour, to: Colour, share: f32) -> Colour {
    let share = share.clamp(0.0, 1.0);
    [0, 1, 2].map(|channel| from[channel] + share * (to[channel] - from[channel]))
}

/// `colour` in so much `light`.
pub(super) fn lit(colour: Colour, light: f32) -> Colour {
    colour.map(|channel| channel * light)
}

#[derive(Clone, Copy)]
pub(super) enum Shape {
    /// Its centre and its two radii.
    Ellipse(Point, [f32; 2]),
    /// Its top left corner and its size.
    Rectangle(Point, [f32; 2]),
    /// Its two ends, which are round, and half its thickness.
    Line(Point, Point, f32),
    /// The tip of an upright triangle, half its base, and its height.
    Peak(Point, [f32; 2]),
}

impl Shape {
    pub fn disc(centre: Point, radius: f32) -> Self {
        Self::Ellipse(centre, [radius; 2])
    }

    /// The top left and the bottom right corner of a box that holds it.
    fn bounds(self) -> [Point; 2] {
        match self {
            Self::Ellipse([x, y], [rx, ry]) => [[x - rx, y - ry], [x + rx, y + ry]],
            Self::Rectangle([x, y], [width, height]) => [[x, y], [x + width, y + height]],
            Self::Line(a, b, radius) => [
                [0, 1].map(|axis| a[axis].min(b[axis]) - radius),
                [0, 1].map(|axis| a[axis].max(b[axis]) + radius),
            ],
            Self::Peak([x, y], [half, height]) => [[x - half, y], [x + half, y + height]],
        }
    }

    /// About how far a point is outside. Inside it is negative.
    fn distance(self, [x, y]: Point) -> f32 {
        let [[left, top], [right, bottom]] = self.bounds();
        match self {
            Self::Ellipse([cx, cy], [rx, ry]) => {
                (((x - cx) / rx).hypot((y - cy) / ry) - 1.0) * rx.min(ry)
            }
            Self::Rectangle(..) => (left - x).max(x - right).max(top - y).max(y - bottom),
            Self::Line([ax, ay], [bx, by], radius) => {
                let [dx, dy] = [bx - ax, by - ay];
                let squared_length = (dx * dx + dy * dy).max(f32::MIN_POSITIVE);
                let along = (((x - ax) * dx + (y - ay) * dy) / squared_length).clamp(0.0, 1.0);
                (x - ax - along * dx).hypot(y - ay - along * dy) - radius
            }
            Self::Peak([tip, _], [half, height]) => {
                let beside = ((x - tip).abs() * height - (y - top) * half) / half.hypot(height);
                beside.max(y - bottom)
            }
        }
    }
}

pub(super) struct Canvas {
    columns: usize,
    rows: usize,
    pixels: Vec<Colour>,
}

impl Canvas {
    pub fn new(columns: usize, rows: usize) -> Self {
        Self {
            columns,
            rows,
            pixels: vec![WHITE; columns * rows],
        }
    }

    /// The right edge. The bottom is at 1.
    pub fn width(&self) -> f32 {
        self.columns as f32 / self.rows as f32
    }

    /// Replaces each pixel with what `change` makes of its place and its colour.
    pub fn map(&mut self, mut change: impl FnMut(Point, Colour) -> Colour) {
        for (index, pixel) in self.pixels.iter_mut().enumerate() {
            let place = [index % self.columns, index / self.columns];
            *pixel = change(place.map(|it| (it as f32 + 0.5) / self.rows as f32), *pixel);
        }
    }

    pub fn fill(&mut self, shape: Shape, colour: Colour) {
        self.paint(shape, 0.0, |_, _| colour);
    }

    /// Like [`Self::map`] within `shape`, whose edge fades over the distance `blur`.
    pub fn paint(&mut self, shape: Shape, blur: f32, change: impl Fn(Point, Colour) -> Colour) {
        let scale = self.rows as f32;
        let edge = blur.max(scale.recip());
        let [first, last] = shape.bounds();
        let span = |axis: usize, count: usize| {
            let end = ((last[axis] + edge) * scale).ceil() as usize;
            ((first[axis] - edge) * scale) as usize..end.min(count)
        };
        for row in span(1, self.rows) {
            for column in span(0, self.columns) {
                let place = [column, row].map(|it| (it as f32 + 0.5) / scale);
                let cover = 0.5 - shape.distance(place) / edge;
                if cover > 0.0 {
                    let pixel = &mut self.pixels[row * self.columns + column];
                    *pixel = mix(*pixel, change(place, *pixel), cover);
                }
            }
        }
    }

    /// Three bytes for each pixel, row by row.
    pub fn to_rgb(&self) -> Vec<u8> {
        let channels = self.pixels.as_flattened().iter();
        channels.map(|it| (it * 255.0).round() as u8).collect()
    }
}
