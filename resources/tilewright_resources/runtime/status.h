#ifndef TW_STATUS_H
#define TW_STATUS_H

/* What the functions of an exported library return. */
enum {
    TW_OK = 0,
    TW_INDEX_OUT_OF_RANGE = 1, /* an index in the data lies outside its tensor; the outputs are unspecified */
    TW_UNSUPPORTED_CPU = 2,    /* this CPU lacks instructions that the library uses */
    TW_BAD_POINTER = 3,        /* a tensor or a pool is NULL or misaligned */
    TW_BUSY = 4,               /* another call is using a workspace that the library owns */
    TW_BAD_COUNT = 5,          /* a number of threads or of arguments is out of range */
    TW_NAME_NOT_FOUND = 6,
    TW_NO_SUCH_FUNCTION = 7,   /* a function index is out of range */
    TW_NO_SUCH_MODULE = 8,     /* a module index is out of range */
    TW_NAME_TAKEN = 9,
    TW_REGISTRY_FULL = 10,
    TW_BUFFER_TOO_SMALL = 11,
    TW_NO_GPU = 12,            /* the library is for a GPU, and there is no driver or no device */
    TW_GPU_FAILED = 13,        /* a call of the GPU's driver failed */
    TW_BAD_SIZE = 14,          /* a size is out of its range, or the model's tensors do not fit together at it */
    TW_OVER_BOUND = 15,        /* a size that depends on data has passed its bound; the outputs are unspecified */
    TW_CONTEXT_FULL = 16       /* a decoder's context has no room for these tokens; its state is as it was */
};

#endif
