/** A typed array, or one with its shape, which is needed only where its length leaves a size in doubt. */
export type Input<T> = T | { data: T; shape: readonly number[] } | { data: T; dims: readonly number[] };
/** A typed array of its own, which later runs leave alone. */
export type Output<T> = T & { shape: number[] };

export interface Tensor {
  name: string;
  dtype: string;
  /** The class of its arrays. */
  Type: new (length: number) => ArrayBufferView;
  /** A size that varies is given by its name, or as null if it follows from others. */
  shape: (number | string | null)[];
  /** A quantised element stands for (element - zeroPoint) * scale. */
  scale?: number;
  zeroPoint?: number;
  /** Or else each channel along this axis has its own. */
  axis?: number;
  scales?: number[];
  zeroPoints?: number[];
}

export interface Model<Name extends keyof Models> {
  readonly name: Name;
  /** The names of all the library's models. */
  readonly models: (keyof Models)[];
  readonly inputs: Tensor[];
  readonly outputs: Tensor[];
  /** The sizes that the inputs may vary in. */
  readonly sizes: { name: string; least: number; most: number; typical: number }[];
  /** For a decoder, the positions that it has room for, and those that are filled. */
  readonly context: number | null;
  readonly length: number | null;
  /** One inference. Throws TypeError or RangeError for wrong inputs, and RunError for a status of the library. */
  run(inputs: Models[Name]["inputs"] | Map<string, Input<ArrayBufferView>> | Input<ArrayBufferView>[]): Models[Name]["outputs"];
  /** One inference, with the time of each step. */
  profile(inputs: Models[Name]["inputs"]): { step: string; seconds: number }[];
  /** Returns a stateful model to its first state. */
  reset(): void;
  /** Has a decoder keep only its first `length` positions. */
  rewind(length: number): void;
  /** Starts the model's random numbers again from this seed. A reset sets the seed to 0. */
  seed(seed: number | bigint): void;
  /** One of the library's models, by default this one, with a state of its own and the same weights. */
  model<Other extends keyof Models = Name>(name?: Other): Model<Other>;
  /** Reads all the weights, and tells whether they have the checksum that they were exported with. */
  checkWeights(): boolean;
}

export class RunError extends Error {
  /** 1: an index is out of range. 14: the sizes do not fit. 15: a size has passed its bound. 16: the context is full. */
  readonly status: number;
}

/** Where the .wasm file is, or its bytes; a Response; or a WebAssembly.Module. */
export type Source = string | ArrayBuffer | ArrayBufferView | object;

/** The library's first model. With no source, the .wasm file lies beside the module. */
export function load(source?: Source | Promise<Source>): Promise<Model<FirstModel>>;
