/* What a library in portable C needs of <math.h>, for a monitor. The compiler's own runtime has all but rint. */
#define NAN __builtin_nanf("")
#define INFINITY __builtin_inff()

#define TW_MATH(type, f, whole) \
    type fabs##f(type), sqrt##f(type), floor##f(type), ceil##f(type), trunc##f(type); \
    static inline type rint##f(type x) { \
        return fabs##f(x) < whole ? __builtin_copysign##f(fabs##f(x) + whole - whole, x) : x; \
    }

TW_MATH(float, f, 0x1p23f)
TW_MATH(double, , 0x1p52)
