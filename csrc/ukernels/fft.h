// The fft microkernels: a complex transform in double, by decimation in frequency, and its inverse.
//
// The spectrum is never put in order. A pass does two levels of butterflies between whole vectors,
// and the last does those inside a vector. A part that fits the first-level cache is finished
// there.
#pragma once

#include "ukernels/vector.h"

namespace jk::JK_ISA {

constexpr int kDoubles = kLanes / 2;

struct Complex {
  Doubles re, im;

  static JK_INLINE Complex At(const double* from, Index half) {
    return {Load(from), Load(from + half)};
  }
  JK_INLINE void Put(double* to, Index half) const { Store(to, re), Store(to + half, im); }
  JK_INLINE Complex operator+(Complex b) const { return {re + b.re, im + b.im}; }
  JK_INLINE Complex operator-(Complex b) const { return {re - b.re, im - b.im}; }
  JK_INLINE Complex operator*(Complex b) const {
    return {re * b.re - im * b.im, re * b.im + im * b.re};
  }
  JK_INLINE Complex TimesConjugate(Complex b) const {
    return {re * b.re + im * b.im, im * b.re - re * b.im};
  }
};

template <bool kInverse>
JK_INLINE void Butterfly(Complex& a, Complex& b, Complex root) {
  if (kInverse) b = b.TimesConjugate(root);
  const Complex difference = a - b;
  a = a + b, b = kInverse ? difference : difference * root;
}

// The levels of the parts of size n and n / 2.
template <bool kInverse>
void TwoLevels(const FftArgs& p, Index n) {
  const Index q = n / 4, half = p.half;
  for (Index part = 0; part < p.size; part += n) {
    for (Index i = 0; i < q; i += kDoubles) {
      const Complex outer = Complex::At(p.roots + n + i, 2 * q), turned = {outer.im, -outer.re};
      const Complex inner = Complex::At(p.roots + 2 * q + i, q);
      Complex v[4];
      JK_UNROLL for (int k = 0; k < 4; ++k) v[k] = Complex::At(p.from + part + i + k * q, half);
      JK_UNROLL for (int level = 0; level < 2; ++level) {
        if (level == kInverse) {
          Butterfly<kInverse>(v[0], v[2], outer), Butterfly<kInverse>(v[1], v[3], turned);
        } else {
          Butterfly<kInverse>(v[0], v[1], inner), Butterfly<kInverse>(v[2], v[3], inner);
        }
      }
      JK_UNROLL for (int k = 0; k < 4; ++k) v[k].Put(p.to + part + i + k * q, half);
    }
  }
}

// The levels inside a pair of vectors. Exchanging blocks of lanes between them makes each level a
// butterfly of the two. The inverse exchanges them back.
template <bool kInverse, int kBlock = kDoubles>
JK_INLINE void InnerLevels(Complex& a, Complex& b, const Complex* roots) {
  const auto exchange = [](Doubles& x, Doubles& y) JK_LAMBDA {
    const Doubles low = Shuffle(x, y, [](int i) { return i & kBlock ? kDoubles + i - kBlock : i; });
    y = Shuffle(x, y, [](int i) { return i & kBlock ? kDoubles + i : (i + kBlock) % kDoubles; });
    x = low;
  };
  if (!kInverse && kBlock < kDoubles) exchange(a.re, b.re), exchange(a.im, b.im);
  if constexpr (kBlock == 1) {
    const Complex difference = a - b;
    a = a + b, b = difference;
  } else {
    if (!kInverse) Butterfly<false>(a, b, *roots);
    InnerLevels<kInverse, kBlock / 2>(a, b, roots + 1);
    if (kInverse) Butterfly<true>(a, b, *roots);
  }
  if (kInverse && kBlock < kDoubles) exchange(a.re, b.re), exchange(a.im, b.im);
}

// The levels of the parts of size n and under, where that is two vectors or four.
template <bool kInverse>
void LastLevels(const FftArgs& p, Index n) {
  Complex roots[3];
  for (int level = 0, block = kDoubles; block > 1; ++level, block /= 2) {
    for (int i = 0; i < kDoubles; ++i) {
      roots[level].re[i] = p.roots[2 * block + i % block];
      roots[level].im[i] = p.roots[3 * block + i % block];
    }
  }
  const Index half = p.half;
  const Complex first = Complex::At(p.roots + 4 * kDoubles, 2 * kDoubles);
  const Complex second = Complex::At(p.roots + 5 * kDoubles, 2 * kDoubles);
  const bool has_four = n > 2 * kDoubles;
  for (double *at = p.to, *const end = at + p.size; at < end; at += 4 * kDoubles) {
    Complex v[4];
    JK_UNROLL for (int k = 0; k < 4; ++k) v[k] = Complex::At(at + k * kDoubles, half);
    if (!kInverse && has_four)
      Butterfly<false>(v[0], v[2], first), Butterfly<false>(v[1], v[3], second);
    InnerLevels<kInverse>(v[0], v[1], roots), InnerLevels<kInverse>(v[2], v[3], roots);
    if (kInverse && has_four)
      Butterfly<true>(v[0], v[2], first), Butterfly<true>(v[1], v[3], second);
    JK_UNROLL for (int k = 0; k < 4; ++k) v[k].Put(at + k * kDoubles, half);
  }
}

// Transforms each part of size n. The first call's is over four vectors.
template <bool kInverse>
void Transform(const FftArgs& p, Index n) {
  if (n <= 4 * kDoubles) return LastLevels<kInverse>(p, n);
  if (!kInverse) TwoLevels<false>(p, n);
  const Index size = p.size > 1024 ? n / 4 : p.size;
  for (double* at = p.to; at < p.to + p.size; at += size) {
    Transform<kInverse>({at, at, size, p.half, p.roots}, n / 4);
  }
  if (kInverse) TwoLevels<true>(p, n);
}

void Fft(const FftArgs& p) { Transform<false>(p, p.size); }
void InverseFft(const FftArgs& p) { Transform<true>(p, p.size); }

void MultiplySpectra(const FftArgs& p, const double* conjugated, bool accumulates) {
  const Index half = p.half;
  for (Index i = 0; i < p.size; i += kDoubles) {
    const Complex product =
        Complex::At(p.from + i, half).TimesConjugate(Complex::At(conjugated + i, half));
    (accumulates ? product + Complex::At(p.to + i, half) : product).Put(p.to + i, half);
  }
}

double Dot(const double* a, const double* b, Index count) {
  Doubles sums[4] = {};
  for (; count >= 4 * kDoubles; count -= 4 * kDoubles) {
    JK_UNROLL for (Doubles& sum : sums) sum += Load(a) * Load(b), a += kDoubles, b += kDoubles;
  }
  double total = Total(sums[0] + sums[1] + sums[2] + sums[3]);
  for (; count > 0; --count) total += *a++ * *b++;
  return total;
}

// As many of T as a vector has doubles.
template <class T>
struct AsDoubles {
  typedef T Vector __attribute__((vector_size(kDoubles * sizeof(T)), aligned(sizeof(T))));
};

template <class T>
double Widen(const T* from, Index count, double* to) {
  Doubles squares[2] = {};
  for (Index i = 0; i < count;) {
    JK_UNROLL for (Doubles& sum : squares) {
      const auto own = reinterpret_cast<const typename AsDoubles<T>::Vector*>(from + i);
      const Doubles value = __builtin_convertvector(*own, Doubles);
      Store(to + i, value), sum += value * value, i += kDoubles;
    }
  }
  return Total(squares[0] + squares[1]);
}

template <class T>
Index Settle(const double* from, Index count, double margin, T* to, Index* doubtful) {
  using Narrow = typename AsDoubles<T>::Vector;
  // Nonzero in a lane that is in doubt, as a NaN always is, and an infinity.
  const auto doubt = [=](Doubles z) JK_LAMBDA {
    if constexpr (sizeof(T) == 8) return ((z > margin) | (z < -margin)) ? z - z : Doubles{} + 1;
    const Narrow gap =
        __builtin_convertvector(z + margin, Narrow) - __builtin_convertvector(z - margin, Narrow);
    return __builtin_convertvector(gap, Doubles);
  };
  Index found = 0;
  for (Index first = 0; first < count; first += 8 * kDoubles) {
    const Index end = Min(first + 8 * kDoubles, count);
    Doubles any = {};
    for (Index i = first; i < end; i += kDoubles) {
      const Doubles z = Load(from + i);
      *reinterpret_cast<Narrow*>(to + i) = __builtin_convertvector(z, Narrow), any += doubt(z);
    }
    if (Total(any) == 0) continue;
    for (Index i = first; i < end; i += kDoubles) {
      const Doubles own = doubt(Load(from + i));
      for (int k = 0; k < kDoubles && i + k < end; ++k) {
        if (own[k] != 0) doubtful[found++] = i + k;
      }
    }
  }
  return found;
}

}  // namespace jk::JK_ISA
