// The gather for CUDA and ROCm. It uses no warp intrinsics or shared memory, so it serves both as it is.
//
// The whole launch travels in the kernel's arguments, with its script if that is short: nothing is copied
// beforehand. device_launch.py fills it in and defines the capitalised limits.

typedef long long int64;
typedef unsigned int uint32;

#ifdef __CUDACC__
struct __attribute__((aligned(16))) Bytes16 { uint32 words[4]; };
#else  // AMD's compiler would keep an array of structs in memory, and not in registers.
typedef uint32 Bytes16 __attribute__((vector_size(16)));
#endif

struct Copy {
    int64 source, source_stride, target, target_stride, size;
    int64 list;         // where the addresses start in the script, or -1 for sources in order
    int64 items;
    int64 width;        // bytes a load: the largest of 1, 2, 4, 8 and 16 that the addresses allow
    int64 first_block;
};

struct Launch {
    int64 fields;
    const int64* script;  // in device memory, or null if it is `short_script`
    Copy copies[MAX_FIELDS];
    int64 short_script[SHORT_SCRIPT];
};

// A field's target is a run of words, cut evenly among blocks: items of any width keep all threads busy.
template <typename Word>
__device__ __forceinline__ void gather_words(const Launch& launch, const Copy& copy) {
    const uint32 words = copy.size / sizeof(Word);
    const int64 first = (blockIdx.x - copy.first_block) * (THREADS * UNROLL);
    const int64 first_item = first / words;
    const uint32 first_word = first - first_item * words;
    Word values[UNROLL];
    Word* targets[UNROLL];
#pragma unroll
    for (int k = 0; k < UNROLL; ++k) {
        const uint32 position = first_word + k * THREADS + threadIdx.x;
        const uint32 word = position % words;
        const int64 i = first_item + position / words;
        targets[k] = 0;
        if (i < copy.items) {
            const int64 record = copy.list < 0 ? i * copy.source_stride
                               : launch.script ? launch.script[copy.list + i]
                                               : launch.short_script[copy.list + i];
            values[k] = Word();
            if (record || copy.list < 0) values[k] = ((const Word*)(record + copy.source))[word];
            targets[k] = (Word*)(copy.target + i * copy.target_stride) + word;
        }
    }
#pragma unroll
    for (int k = 0; k < UNROLL; ++k)
        if (targets[k]) *targets[k] = values[k];
}

extern "C" __global__ void gather(const Launch launch) {
    int field = 0;
    while (field + 1 < launch.fields && launch.copies[field + 1].first_block <= blockIdx.x) ++field;
    const Copy& copy = launch.copies[field];
    switch (copy.width) {
        case 16: gather_words<Bytes16>(launch, copy); break;
        case 8: gather_words<int64>(launch, copy); break;
        case 4: gather_words<uint32>(launch, copy); break;
        case 2: gather_words<unsigned short>(launch, copy); break;
        default: gather_words<unsigned char>(launch, copy);
    }
}

struct Span { int64 source, size, target, room; };

template <typename Word>
__device__ __forceinline__ void move_words(const Span& span, int64 part, int64 parts) {
    const int64 words = span.size / sizeof(Word), room = span.room / sizeof(Word);
    for (int64 word = part * THREADS + threadIdx.x; word < room; word += parts * THREADS) {
        Word value = Word();
        if (word < words) value = ((const Word*)span.source)[word];
        ((Word*)span.target)[word] = value;
    }
}

// Ragged values: `parts` blocks share each span.
extern "C" __global__ void move(const Span* spans, int64 parts) {
    const Span span = spans[blockIdx.x / parts];
    const int64 bits = span.source | span.size | span.target | span.room, part = blockIdx.x % parts;
    if (bits % 16 == 0) move_words<Bytes16>(span, part, parts);
    else if (bits % 4 == 0) move_words<uint32>(span, part, parts);
    else move_words<unsigned char>(span, part, parts);
}
